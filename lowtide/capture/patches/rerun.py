"""If a graph raises before its first write, runs its frame again uncompiled.

Dynamo applies a frame's Python-side changes only after the graph, and drops its handlers. An error in the graph would
therefore miss the changes that came before it, and reach no `except` or `finally`. But a graph runs its checks before
it changes anything. So the original code can start over, and fail exactly as eager does.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import create_call_function, create_dup_top, create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch.utils.checkpoint import _StopRecomputationError

from lowtide.capture.patches.intercept import Reach, clean_up_now, fallbacks, intercepts, is_under_handler, notes
from lowtide.compat.dynamo_graphs import note_watched_errors
from lowtide.errors import LowtideError, LowtideWarning
from lowtide.execute.failures import AsWrittenError, Transaction, is_final, undoing_on_failure

_JUMP_IF_FALSE = "POP_JUMP_FORWARD_IF_FALSE" if sys.version_info[:2] == (3, 11) else "POP_JUMP_IF_FALSE"
# A checkpoint stops its repeated forward by raising, once it has all that it wants.
_NOT_FAILURES = (LowtideError, LowtideWarning, _StopRecomputationError)
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


@dataclass
class _Frame:
    has_handlers: bool = False
    has_graph: bool = False


@dataclass(frozen=True)
class Failure:
    """What a frame gets in place of its graph's results. It has no traceback, which would hold the graph's tensors."""

    error: str | None  # None if the graph did not run
    code: CodeType
    has_handlers: bool


@intercepts(SubgraphTracer, "create_node", Reach.BACKWARD)
def _note_handlers(create: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    frame = notes(tracer.output_graph, _Frame)
    frame.has_handlers = frame.has_handlers or is_under_handler(tracer.output_graph.current_tx)
    return create(tracer, *args, **kwargs)


@intercepts(OutputGraph, "call_user_compiler", Reach.BACKWARD)
def _catching(compile_graph: Any, output: Any, module: Any, *args: Any) -> Callable[..., Any]:
    has_handlers, notes(output, _Frame).has_graph = notes(output, _Frame).has_handlers, True
    if has_handlers or module.graph.find_nodes(op="call_function", target=torch._assert_async):
        note_watched_errors(module)
    graph, code = compile_graph(output, module, *args), _with_positional_parameters(output.root_tx.f_code)

    def run(*inputs: Any) -> Any:
        try:
            with undoing_on_failure():
                return graph(*inputs)
        except _NOT_FAILURES:
            raise
        except AsWrittenError:
            return Failure(None, code, has_handlers)
        except Exception as error:
            # Eager would run out of memory too, so a second run is worthwhile only to reach a handler.
            is_hopeless = isinstance(error, torch.OutOfMemoryError) and not has_handlers
            if is_hopeless or is_final(error) or not isinstance(graph, Transaction):  # a nested `torch.compile`'s
                raise
            return Failure(type(error).__name__, code, has_handlers)

    return run


def has_graph(output: Any) -> bool:
    return notes(output, _Frame).has_graph


def _with_positional_parameters(code: CodeType) -> CodeType:
    """A copy that takes the frame's arguments as the frame holds them, and that Dynamo leaves alone."""
    flags = code.co_flags & ~_STARRED
    copy = code.replace(co_argcount=len(_parameters(code)), co_kwonlyargcount=0, co_flags=flags)
    skip_code(copy)
    return copy


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _STARRED).bit_count()]


@intercepts(PyCodegen, "make_call_generated_code", Reach.BACKWARD)
def _call_graph(generate: Any, codegen: Any, name: str) -> None:
    """Adds `if type(results) is Failure: return rerun(results, closure, arguments)`."""
    generate(codegen, name)
    code, succeeded, failure = codegen.tx.f_code, create_instruction("NOP"), codegen.new_var("failure")
    codegen.extend_output([create_dup_top(), codegen.create_load_attr("__class__")])
    codegen.load_import_from(__name__, Failure.__name__)
    codegen.extend_output([create_instruction("IS_OP", arg=0), create_instruction(_JUMP_IF_FALSE, target=succeeded)])
    codegen.append_output(codegen.create_store(failure))
    codegen.add_push_null(lambda: codegen.load_import_from(__name__, rerun.__name__))
    cells = [codegen.create_load_closure(each) for each in code.co_freevars]
    loads = [
        codegen.create_load_deref(each) if each in code.co_cellvars else codegen.create_load(each)
        for each in _parameters(code)
    ]
    codegen.append_output(codegen.create_load(failure))
    for items in (cells, loads):
        codegen.extend_output([*items, create_instruction("BUILD_TUPLE", arg=len(items))])
    codegen.extend_output([*create_call_function(3, False), create_instruction("RETURN_VALUE"), succeeded])


def rerun(failure: Failure, closure: tuple[CellType, ...], arguments: tuple[Any, ...]) -> Any:
    result = _original(failure.code, sys._getframe(1).f_globals, closure)(*arguments)
    _report(failure)
    return result


skip_code(rerun.__code__)


@torch.compiler.disable
def _original(code: CodeType, names: dict[str, Any], closure: tuple[CellType, ...]) -> Callable[..., Any]:
    clean_up_now()
    function = FunctionType(code, names, closure=closure)
    # Under a byte budget the functions that it calls are compiled, as they are around a graph break.
    return function if isinstance(fallbacks().options.budget, int) else torch.compiler.disable(function)


@torch.compiler.disable
def _report(failure: Failure) -> None:
    if failure.error:
        fallbacks().after_rerun(failure.error, may_be_handled=failure.has_handlers)
