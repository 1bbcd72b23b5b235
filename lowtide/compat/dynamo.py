"""Dynamo's settings, and what it knows about a graph."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable
from itertools import takewhile
from types import CodeType
from typing import Any

from torch import fx
from torch._dynamo import config
from torch._dynamo.exc import FailOnRecompileLimitHit, InternalTorchDynamoError, TorchDynamoException, TorchRuntimeError
from torch._dynamo.symbolic_convert import InstructionTranslator

from lowtide.compat.recurrent import BETWEEN_GRAPHS

# What a whole-graph compilation raises, before any of the code has run.
TRACING_ERRORS = (TorchDynamoException, FailOnRecompileLimitHit)

# Each shape, mode and set of options is one compilation, and past the limit Dynamo runs the code eagerly.
_RECOMPILE_LIMIT = 64


def settings_patcher() -> Callable[[], Callable[[], None]]:
    """A quick function that applies our settings and returns the function that takes them back."""
    # transformers adds these to every logger, and calls one between the head and the loss.
    notices = {getattr(logging.Logger, name) for name in ("warning_once", "info_once") if hasattr(logging.Logger, name)}
    settings: dict[str, Any] = {
        "trace_autograd_ops": True,
        "allow_rnn": config.allow_rnn or BETWEEN_GRAPHS,
        "optimize_ddp": False,  # it would split the graph at every bucket
        "recompile_limit": max(config.recompile_limit, _RECOMPILE_LIMIT),
        "ignore_logging_functions": config.ignore_logging_functions | notices,
    }
    return config._make_closure_patcher(**settings)  # type: ignore[attr-defined]


def failed_before_running(error: Exception) -> bool:
    """Whether Dynamo raised `error` while tracing the outermost frame, so that none of the user's code has run."""
    if not isinstance(error, (TorchRuntimeError, InternalTorchDynamoError)):
        return False
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)][1:]
    before_tracing = takewhile(lambda file: not file.endswith("convert_frame.py"), files)
    return all(file.endswith("eval_frame.py") for file in before_tracing)


def graph_break_of(module: fx.GraphModule) -> tuple[str, str] | None:
    """Why the graph ends before its function does, and at which line."""
    cause = getattr(module, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return None
    frame = cause.user_stack[-1] if cause.user_stack else None
    return cause.reason.strip().partition("\n")[0], f"{frame.filename}:{frame.lineno}" if frame else ""


def is_custom_function(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", None) == "autograd_function_apply"


def code_being_traced() -> CodeType:
    return InstructionTranslator.current_tx().f_code


def is_torch_compiled(target: Any) -> bool:
    """Whether `torch.compile` made it. Its backend cannot be told from outside."""
    inner = getattr(target, "_compiled_call_impl", None) or target
    return hasattr(inner, "_torchdynamo_orig_callable") or hasattr(inner, "_orig_mod")
