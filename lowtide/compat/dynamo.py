"""What Dynamo knows about a graph, and about its own errors."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import fx
from torch._dynamo import config, convert_frame, eval_frame, trace_rules
from torch._dynamo.exc import FailOnRecompileLimitHit, InternalTorchDynamoError, TorchDynamoException, TorchRuntimeError
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

# What a whole-graph compilation raises, before any of the code has run.
TRACING_ERRORS = (TorchDynamoException, FailOnRecompileLimitHit)


def failed_before_running(error: Exception, patched_in: str) -> bool:
    """Whether Dynamo raised `error` while tracing the outermost frame, so that none of the user's code has run.

    `patched_in` is the file of the wrapper through which Dynamo starts to trace.
    """
    if not isinstance(error, (TorchRuntimeError, InternalTorchDynamoError)):
        return False
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)][1:]
    before_tracing = takewhile(lambda file: file not in (convert_frame.__file__, patched_in), files)
    return all(file == eval_frame.__file__ for file in before_tracing)


def what_disables_dynamo() -> str | None:
    """The setting under which `torch.compile` runs all code eagerly, if one is on."""
    if config.disable:
        return "TORCH_COMPILE_DISABLE=1 or torch._dynamo.config.disable"
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "TORCHDYNAMO_DISABLE=1"
    return 'the stance "force_eager"' if eval_frame._stance.stance == "force_eager" else None


def stance_that_avoids_the_backend() -> str | None:
    """The stance under which some calls run eagerly or through another backend, if one is set."""
    stance = eval_frame._stance
    if stance.backend is not None:
        return "force_backend"
    return None if stance.stance in ("default", "fail_on_recompile") else stance.stance


def graph_break_of(module: fx.GraphModule) -> tuple[str, str] | None:
    """Why the graph ends before its function does, and at which line."""
    cause = getattr(module, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return None
    frame = cause.user_stack[-1] if cause.user_stack else None
    reason = (
        cause.reason.strip().partition("\n")[0].replace("step_unsupported", "the rest of the function runs eagerly")
    )
    return reason, f"{frame.filename}:{frame.lineno}" if frame else ""


def leave_frame_alone(function: Callable[..., Any]) -> None:
    """Dynamo still inlines it, and compiles what it calls, but makes no graph of its own for it."""
    eval_frame.skip_code(function.__code__)


def expect_to_change(tensor: torch.Tensor, dim: int) -> None:
    """The next graph that takes `tensor` is compiled for any size of `dim`, if the code allows it."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def is_traced_by_another_tool() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_exporting() or is_fx_symbolic_tracing()


def is_allowed_in_graph(kind: type) -> bool:
    """Dynamo takes such a class for an op, and cannot look its methods up on it."""
    return trace_rules.is_callable_allowed(kind)


def is_torch_compiled(target: Any) -> bool:
    """Whether `torch.compile` made it. Its backend cannot be told from outside."""
    inner = getattr(target, "_compiled_call_impl", None) or target
    return hasattr(inner, "_torchdynamo_orig_callable") or hasattr(inner, "_orig_mod")
