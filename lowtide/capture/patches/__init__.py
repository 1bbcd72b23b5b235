"""What Dynamo must be taught to capture a training step as one graph.

Each module wraps a few of Dynamo's methods. The wrappers act only on a thread that is inside `tracing_steps()`.
"""

from lowtide.capture.patches import (  # noqa: F401
    asserts,
    backward,
    calls,
    frames,
    logs,
    namespaces,
    numbers,
    optimizers,
    outputs,
    rerun,
    schedulers,
    settings,
)
from lowtide.capture.patches.intercept import UntraceableError, as_one_graph, tracing_backward, tracing_steps

__all__ = ["UntraceableError", "as_one_graph", "tracing_backward", "tracing_steps"]
