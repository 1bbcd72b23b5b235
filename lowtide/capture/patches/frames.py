"""Detects the frames that Dynamo gives up on, which it does without telling any backend.

Dynamo cannot resume inside a loop, a `try` block or most `with` blocks, so after a graph break there it runs the whole
function eagerly. It also does so, permanently, once it has compiled a function too often.
"""

from __future__ import annotations

import re
import traceback
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch._dynamo import convert_frame, external_utils
from torch._dynamo.exc import TorchRuntimeError, Unsupported, UserError
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.utils import ExactWeakKeyDictionary

from lowtide.capture.fallbacks import Fallbacks, SkippedFrame
from lowtide.capture.patches.intercept import (
    Reach,
    UntraceableError,
    callers,
    fallbacks,
    intercepts,
    is_under_handler,
    may_break_graph,
    notes,
)
from lowtide.compat.dynamo import graph_break_of
from lowtide.compat.frames import modules_being_called
from lowtide.compat.fsdp import Sharded
from lowtide.compat.symbolic import hint_of
from lowtide.origins import is_the_users, short_path
from lowtide.remarks import Edit, Refusal

# Dynamo traces such a function once. Another callable meets it only as the function that a break comes out of.
_skipped = ExactWeakKeyDictionary()
# Compiled as a frame of its own, it would say yes to eager code, such as FSDP's backward hooks in torch 2.11.
_IS_COMPILING = external_utils.is_compiling.__code__
# A frame is given up once it has compiled at this many calls in a row for a number's sake.
_MOST_IN_A_ROW = 8
# The same, for any cause, if the caller has another way to rewrite the code.
_MOST_IN_A_ROW_AS_ONE_GRAPH = 3
_LINE_OF_A_GUARD = re.compile(r"# (\S+):(\d+) in ")
_GUARD_ON_A_NUMBER = re.compile(r"^(?!.*\.(size|stride)\(\)).* == -?\d")


class _LimitError(Exception):
    """Raised inside Dynamo when a frame has compiled too often, to carry the refusal out."""


@dataclass
class _Streaks:
    # By code: the last call at which it compiled, and at how many calls in a row it had.
    last: dict[Any, tuple[int, int]] = field(default_factory=dict)


@dataclass
class _Trace:
    # those made by this frame itself, not by a user's function that it calls
    own_nodes: list[Any] = field(default_factory=list)
    in_loop: bool = False


@dataclass
class _Conversion:
    """Notes on the frame that Dynamo is compiling. Under `fullgraph` there are none: the limit raises anyway."""

    code: Any
    causes: list[str] = field(default_factory=list)
    failed_under_handler: bool = False
    is_bookkeeping: bool = False


_conversion: ContextVar[_Conversion | None] = ContextVar("conversion", default=None)


@intercepts(convert_frame.ConvertFrame, "__call__", Reach.BACKWARD)
def _convert(convert: Any, converter: Any, frame: Any, cache_entry: Any, *args: Any, **kwargs: Any) -> Any:
    told, code, conversion = fallbacks(), frame.f_code, _Conversion(frame.f_code)
    if cache_entry is None:  # as after `torch.compiler.reset()`
        told.at_limit.pop(code, None)
    if code in told.at_limit:
        told.before_limit(told.at_limit[code])
        return as_written()
    call = _call_from_sharded_loop(code, told)
    if call in told.bookkeeping or code is _IS_COMPILING:
        return as_written()
    token = _conversion.set(conversion)
    try:
        converted = convert(converter, frame, cache_entry, *args, **kwargs)
    except _LimitError as limit:
        if not may_break_graph():
            raise UntraceableError(limit.args[0].reason, limit.args[0].source) from None
        told.at_limit[code] = limit.args[0]
    except TorchRuntimeError:
        if not (conversion.failed_under_handler and told.leaves_to_handler(code)):
            raise
        return as_written()
    else:
        told.after_conversion(code)
        if call and conversion.is_bookkeeping:
            told.bookkeeping.add(call)
            return as_written()
        return converted
    finally:
        _conversion.reset(token)
    told.before_limit(told.at_limit[code])
    return as_written()


def _call_from_sharded_loop(code: Any, told: Fallbacks) -> tuple[Any, ...] | None:
    """With the line that it is called from, since one decorator's code may wrap any function."""
    # By identity, since code that Dynamo has rewritten may hold constants that cannot be hashed.
    loops = {id(skipped) for skipped, frame in told.skipped.items() if frame.is_sharded}
    frames = traceback.walk_stack(None) if loops else ()
    return next(((code, frame.f_code, line) for frame, line in frames if id(frame.f_code) in loops), None)


@intercepts(OutputGraph, "call_user_compiler", Reach.BACKWARD)
def _note_bookkeeping(compile_graph: Any, output: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """A function of integers alone, such as one that makes a mask, is better left as it is.

    transformers sees that a mask is causal, and drops it, only if it is not traced. The layers' graph could not tell.
    """
    if conversion := _conversion.get():
        values = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        has_floats = any(isinstance(value, Tensor) and value.is_floating_point() for value in values)
        conversion.is_bookkeeping = not has_floats and graph_break_of(module) is None
    return compile_graph(output, module, *args, **kwargs)


def as_written() -> ConvertFrameReturn:
    """Skip the frame for this call only. Marking its code would silently affect every other callable too."""
    return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.RUN_ONLY), apply_to_code=False)


@intercepts(convert_frame, "get_and_maybe_log_recompilation_reasons", Reach.BACKWARD)
def _note_causes(find: Any, *args: Any, **kwargs: Any) -> list[str]:
    causes = find(*args, **kwargs)
    if conversion := _conversion.get():
        conversion.causes += causes
    return causes


@intercepts(convert_frame, "exceeds_recompile_limit", Reach.BACKWARD)
def _stop_at_limit(exceeds: Any, cache_size: Any, compile_id: Any) -> tuple[bool, str]:
    verdict = exceeds(cache_size, compile_id)
    if (conversion := _conversion.get()) is None:
        return verdict
    if verdict[0]:
        count = compile_id.frame_compile_id
        raise _LimitError(_too_often(f"the recompile limit is reached after {count} compilations", conversion))
    if _compiles_at_every_call(conversion):
        raise _LimitError(_too_often("the code compiles again at every step", conversion))
    return verdict


def _compiles_at_every_call(conversion: _Conversion) -> bool:
    call, streaks = fallbacks().calls, notes(fallbacks(), _Streaks).last
    last, streak = streaks.get(conversion.code, (call, 0))
    counts = not may_break_graph() or _GUARD_ON_A_NUMBER.match(_failed_condition(conversion))
    if not conversion.causes or not counts or last < call - 1:
        streak = 0
    streaks[conversion.code] = call, streak + 1 if last < call or not streak else streak
    return streak >= (_MOST_IN_A_ROW if may_break_graph() else _MOST_IN_A_ROW_AS_ONE_GRAPH)


def _failed_condition(conversion: _Conversion) -> str:
    if not conversion.causes:
        return "unknown"
    return conversion.causes[0].partition(": ")[2].partition("\n")[0].partition("  #")[0].strip()


def _too_often(reason: str, conversion: _Conversion) -> Refusal:
    code = conversion.code
    lines = [*_LINE_OF_A_GUARD.findall("".join(conversion.causes[:1])), (code.co_filename, code.co_firstlineno)]
    source = next((f"{short_path(file)}:{line}" for file, line in lines if is_the_users(file)), "")
    if may_break_graph():
        reason += ", so calls that match none of its graphs run eagerly"
    hint = Edit("pass what keeps changing as a tensor, or read it outside the compiled code")
    return Refusal(
        "capture", f"{reason}. The last condition that failed: {_failed_condition(conversion)}", source, hint
    )


@intercepts(InstructionTranslatorBase, "run", Reach.BACKWARD)
def _note_skip(run: Any, tx: Any) -> None:
    trace, code = notes(tx.output, _Trace), tx.f_code
    try:
        run(tx)
    except TorchRuntimeError:  # an op refuses its operands, such as for their shapes
        if (conversion := _conversion.get()) and is_under_handler(tx):
            conversion.failed_under_handler = True
        raise
    except (Unsupported, UserError):
        if tx.one_graph or tx.error_on_graph_break or not is_the_users(code.co_filename):
            raise
        if tx.parent is None and (trace.in_loop or is_under_handler(tx)):
            place = "a loop" if trace.in_loop else "a try or with block"
            nbytes = max(map(_activation_bytes, trace.own_nodes), default=0)
            is_sharded = bool(Sharded(modules_being_called()))
            _skipped[code] = SkippedFrame(code.co_name, f"{code.co_filename}:{tx.lineno}", place, nbytes, is_sharded)
        if code in _skipped:
            fallbacks().skipped[code] = _skipped[code]
        raise


@intercepts(InstructionTranslatorBase, "maybe_has_backedge", Reach.BACKWARD)
def _is_in_loop(ask: Any, tx: Any) -> bool:
    in_loop = notes(tx.output, _Trace).in_loop = ask(tx)
    return in_loop


@intercepts(SubgraphTracer, "create_node", Reach.BACKWARD)
def _note_own_node(create: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    node, output = create(tracer, *args, **kwargs), tracer.output_graph
    *inlined, _ = callers(output.current_tx)
    if node.op.startswith("call") and not any(is_the_users(tx.f_code.co_filename) for tx in inlined):
        notes(output, _Trace).own_nodes.append(node)
    return node


def _activation_bytes(node: Any) -> int:
    value = node.meta.get("example_value")
    if not isinstance(value, Tensor) or value.grad_fn is None or value._is_view() or value.ndim == 0:
        return 0
    return hint_of(value.numel()) * value.itemsize
