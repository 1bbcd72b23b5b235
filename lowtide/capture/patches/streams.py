"""Code that names a stream or an event, or that synchronises, ends the graph and runs as written.

A plan reorders ops, and runs them all on the stream that is current when it is called. So a graph must hold nothing
whose meaning depends on the order of launches. To Dynamo, streams and events become objects like any other.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch._dynamo.source import CurrentStreamSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.builder import VariableBuilder

from lowtide.capture.fallbacks import SkippedFrame
from lowtide.capture.patches.intercept import (
    Arguments,
    Keywords,
    Reach,
    end_graph,
    fallbacks,
    intercepts,
    python_function,
    python_object,
)
from lowtide.origins import is_the_users

_DEVICES = (torch.accelerator, torch.cuda, torch.xpu, torch.mps, torch.mtia)
_CLASSES = (torch.Stream, torch.Event, torch.mps.Event, torch.cuda.StreamContext, torch.xpu.StreamContext)
_FUNCTIONS = [
    getattr(device, name)
    for device in _DEVICES
    for name in ("synchronize", "stream", "current_stream", "default_stream", "set_stream")
    if hasattr(device, name)
]
_REASON = "the code names a stream or an event, or waits for the device"
_HINT = "do that before or after the compiled code"


@intercepts(VariableBuilder, "_wrap", Reach.BACKWARD)
def _as_plain_object(wrap: Any, builder: Any, value: Any) -> Any:
    is_the_codes = issubclass(type(value), _CLASSES) and not isinstance(builder.source, CurrentStreamSource)
    if is_the_codes and value not in builder.tx.output.side_effects:
        return builder.wrap_user_defined(value)
    return wrap(builder, value)


@intercepts(InstructionTranslatorBase, "call_function", Reach.BACKWARD)
def _call_or_break(call: Any, tx: Any, callee: Any, args: Arguments, kwargs: Keywords) -> None:
    if _concerns_streams(callee):
        end_graph(_REASON, _HINT)
    call(tx, callee, args, kwargs)


@intercepts(InstructionTranslatorBase, "setup_or_before_with", Reach.BACKWARD)
def _enter_or_break(enter: Any, tx: Any, instruction: Any) -> None:
    """Dynamo cannot resume inside such a block. The rest of the function runs as written, and its callees compile."""
    if _is_stream_or_event(tx.stack[-1]):
        code = tx.f_code
        if tx.parent is None and is_the_users(code.co_filename):
            source = f"{code.co_filename}:{tx.lineno}"
            fallbacks().skipped[code] = SkippedFrame(code.co_name, source, "a stream's with block", 0, False)
        end_graph(_REASON, _HINT)
    enter(tx, instruction)


def _concerns_streams(callee: Any) -> bool:
    function, owners = python_function(callee)
    if inspect.isclass(function):
        return issubclass(function, _CLASSES)
    is_record_stream = vars(callee.realize()).get("name") == "record_stream" or function is torch.Tensor.record_stream
    return is_record_stream or any(function is each for each in _FUNCTIONS) or any(map(_is_stream_or_event, owners))


def _is_stream_or_event(variable: Any) -> bool:
    return issubclass(type(python_object(variable)), _CLASSES)
