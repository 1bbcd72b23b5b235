"""What Dynamo must be taught to capture a training step as one graph.

Each module declares a few patches in the table of `lowtide.patching`. The wrappers around Dynamo's methods act only on
a thread that is inside `tracing_steps()` or `tracing_backward()`.
"""

from lowtide.capture.patches import (  # noqa: F401
    alignments,
    arithmetic,
    asserts,
    backward,
    buckets,
    calls,
    checkpoints,
    distributions,
    exporting,
    frames,
    functions,
    hosted,
    lapses,
    lazy_outputs,
    logs,
    masks,
    module_calls,
    namespaces,
    notices,
    numbers,
    numpy_values,
    optimizers,
    outputs,
    python_draws,
    rerun,
    schedulers,
    scopes,
    settings,
    signals,
    streams,
    threads,
)
from lowtide.capture.patches.intercept import (
    UntraceableError,
    as_one_graph,
    is_in_our_call,
    tracing_backward,
    tracing_steps,
)

__all__ = ["UntraceableError", "as_one_graph", "is_in_our_call", "tracing_backward", "tracing_steps"]
