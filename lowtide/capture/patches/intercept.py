"""Wrappers around Dynamo's methods that are inert outside our own calls."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import IntEnum
from typing import Any, NoReturn, TypeVar

from torch._dynamo import error_on_graph_break
from torch._dynamo.exc import (
    FailOnRecompileLimitHit,
    RestartAnalysis,
    TorchRuntimeError,
    Unsupported,
    UserError,
    unimplemented,
)
from torch._dynamo.source import GlobalSource
from torch._dynamo.variables import LazyVariableTracker, UserFunctionVariable, VariableTracker
from torch.optim import Optimizer

from lowtide.capture.apart import UpdatesApart
from lowtide.capture.fallbacks import Fallbacks
from lowtide.execute.signals import releasing_signals
from lowtide.options import Options
from lowtide.origins import is_the_users, short_path
from lowtide.patching import declare_wrapper, install_patches
from lowtide.versions import torch_version

Arguments = list[Any]
Keywords = dict[str, Any]
Interceptor = Callable[..., Any]
T = TypeVar("T")


class Reach(IntEnum):
    """Which wrappers are active. A module gets all but those for tracing an optimizer and its schedule."""

    NONE, BACKWARD, STEPS = range(3)


class _Thread(threading.local):
    reach = Reach.NONE
    options = Options()
    apart: UpdatesApart | None = None
    is_whole = False
    cleanups = ExitStack()
    fallbacks = Fallbacks(Options())


_thread = _Thread()


class UntraceableError(Exception):
    """Dynamo could not make one graph of a call, none of which has run. `source` is the user's file and line."""

    def __init__(self, reason: str, source: str) -> None:
        super().__init__(reason)
        self.source = source


@contextmanager
def tracing_steps(options: Options, apart: UpdatesApart | None = None) -> Iterator[None]:
    outer = _thread.reach, _thread.options, _thread.apart, _thread.cleanups
    _thread.reach, _thread.options, _thread.apart = Reach.STEPS, options, apart
    try:
        with releasing_signals(), ExitStack() as _thread.cleanups:
            if apart:
                apart.put_in_place(_thread.cleanups)
            yield
    finally:
        _thread.reach, _thread.options, _thread.apart, _thread.cleanups = outer


def after_the_call(cleanup: Callable[[], None]) -> None:
    """Run `cleanup` when the call that is being traced has returned or raised."""
    _thread.cleanups.callback(cleanup)


def take_apart(optimizer: Optimizer) -> bool:
    """Run its update outside this call's graphs from now on. False if that is not possible, or is done already."""
    return may_break_graph() and _thread.apart is not None and _thread.apart.take(optimizer, _thread.cleanups)


def clean_up_now() -> None:
    _thread.cleanups.close()


@contextmanager
def tracing_backward(fallbacks: Fallbacks) -> Iterator[None]:
    install_patches()
    outer = _thread.reach, _thread.fallbacks
    _thread.reach, _thread.fallbacks = max(_thread.reach, Reach.BACKWARD), fallbacks
    try:
        yield
    finally:
        _thread.reach, _thread.fallbacks = outer


def is_in_our_call() -> bool:
    return _thread.reach > Reach.NONE


def may_break_graph() -> bool:
    return not _thread.is_whole


def fallbacks() -> Fallbacks:
    """The `Fallbacks` of the innermost compiled callable that is running."""
    return _thread.fallbacks


def options_of_step() -> Options:
    return _thread.options


def breaks_as_asked() -> AbstractContextManager[Any]:
    """Make graph breaks errors if `as_one_graph` is active.

    Dynamo's switch is process-wide, so it is set only while this thread holds the compile lock.
    """
    return error_on_graph_break(True) if _thread.is_whole else nullcontext()


@contextmanager
def as_one_graph() -> Iterator[None]:
    outer, _thread.is_whole = _thread.is_whole, True
    try:
        yield
    except (Unsupported, UserError, TorchRuntimeError, FailOnRecompileLimitHit) as error:
        frames = [frame for frame in getattr(error, "real_stack", None) or () if is_the_users(frame.filename)]
        source = f"{short_path(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
        raise UntraceableError(str(error).strip().partition("\n")[0], source) from error
    finally:
        _thread.is_whole = outer


def intercepts(
    owner: Any, name: str, reach: Reach = Reach.STEPS, *, mended_in: tuple[int, int] | None = None
) -> Callable[[Interceptor], Interceptor]:
    """Route calls of `owner.name` through the decorated function, which gets the original as its first argument.

    From the version of torch that it is `mended_in`, nothing is changed.
    """

    def declare(interceptor: Interceptor) -> Interceptor:
        if mended_in is None or torch_version() < mended_in:
            declare_wrapper(owner, name, interceptor, lambda: _thread.reach >= reach)
        return interceptor

    return declare


def notes(holder: Any, kind: type[T]) -> T:
    """Our own record of type `kind` on one of Dynamo's objects, which lives as long as that object."""
    table = vars(holder).setdefault("_lowtide_notes", {})
    if kind not in table:
        table[kind] = kind()
    return table[kind]


def callers(tx: Any) -> Iterator[Any]:
    """The frame that is being traced, then the one that it is inlined in, and so on."""
    while tx is not None:
        yield tx
        tx = tx.parent


def is_under_handler(tx: Any) -> bool:
    """Is a `try` block open, or a `with` block other than torch's own, such as `no_grad`?"""

    def in_try(frame: Any) -> bool:
        if sys.version_info < (3, 11):
            return any(block.inst.opname != "SETUP_WITH" for block in frame.block_stack)
        entry = frame.current_instruction.exn_tab_entry
        return entry is not None and not (frame.block_stack and entry.target is frame.block_stack[-1].target)

    return any(frame.active_generic_context_managers or in_try(frame) for frame in callers(tx))


def restart(tx: Any, reason: str) -> NoReturn:
    """Trace the frame again from its start. What is noted on `tx.speculation_log` stays."""
    tx.speculation_log.clear()
    raise RestartAnalysis(restart_reason=reason)


def inline(tx: Any, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> VariableTracker:
    return tx.inline_user_function_return(UserFunctionVariable(function), args, kwargs)  # type: ignore[arg-type]


def held(tx: Any, value: Any) -> VariableTracker:
    """A variable for an object that the frame does not name, but that its guards and its epilogue can reach."""
    return VariableTracker.build(tx, value, GlobalSource(tx.output.install_global_by_id("__lowtide", value)))


def python_object(variable: Any) -> Any:
    """The object that a variable stands for, or None. It adds no guard."""
    if isinstance(variable, LazyVariableTracker) and not variable.is_realized():
        return variable.peek_value()
    return vars(variable.unwrap()).get("value") if variable is not None else None


def python_function(variable: Any) -> tuple[Any, list[Any]]:
    """The function that calling `variable` runs, and the `self` that it is bound to, if any."""
    fields = vars(variable.realize())
    function = next((fields[name] for name in ("fn", "wrapper_obj", "value") if name in fields), None)
    return function, [fields[name] for name in ("obj", "self_obj") if name in fields]


def end_graph(reason: str, hint: str) -> NoReturn:
    unimplemented(gb_type=reason, context="", explanation=reason, hints=[hint])
