"""Much of the state of torch's compilers belongs to the process. This keeps one thread's use of it from the others."""

from __future__ import annotations

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar
from unittest import mock

import torch
from torch._dynamo.convert_frame import compile_lock

from lowtide.compat.autograd import is_in_backward
from lowtide.progress import without_closed_stderr

T = TypeVar("T")
P = ParamSpec("P")

# Every change that lowtide makes to the state of the process is made under this lock, which is Dynamo's own.
process_lock = compile_lock
_YOUNG_OBJECTS = 100_000


def _is_autograds_thread() -> bool:
    return is_in_backward() and isinstance(threading.current_thread(), threading._DummyThread)


_has_callers_settings = ContextVar("has_callers_settings", default=False)


def with_callers_settings(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that compiles, and that a GPU's backward may call from autograd's own thread.

    After torch 2.11 its settings are context variables, which that thread lacks. `backward()` hands them over.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if _has_callers_settings.get() or not (_is_autograds_thread() and torch._C._is_key_in_tls("context")):
            return function(*args, **kwargs)
        callers = torch._C._get_obj_in_tls("context")
        context = callers.copy()
        context.run(_has_callers_settings.set, True)
        try:
            return context.run(function, *args, **kwargs)
        finally:
            torch._C._stash_obj_in_tls("context", callers)  # tracing runs a backward, whose end removes it

    return run


class PerThread(Generic[T]):
    """A setting that holds for a while in one thread, and in the backwards that autograd's own threads run for it."""

    def __init__(self) -> None:
        self._settings: dict[object, tuple[int, T]] = {}

    @contextmanager
    def set_to(self, value: T) -> Iterator[None]:
        self._settings[key := object()] = threading.get_ident(), value
        try:
            yield
        finally:
            del self._settings[key]

    def get(self) -> T | None:
        if not self._settings:
            return None
        is_autograds = _is_autograds_thread()
        settings = reversed(list(self._settings.values()))
        return next((value for owner, value in settings if is_autograds or owner == threading.get_ident()), None)


# While it is true, compiled code runs as written. `torch.compiler.set_stance` would do that to every thread.
forced_eager: PerThread[bool] = PerThread()
is_compiling: PerThread[bool] = PerThread()


@contextmanager
def compiling() -> Iterator[None]:
    """Take turns with every other compilation, as Dynamo does: tracers, patches and configs are shared."""
    with process_lock, is_compiling.set_to(True), collecting_seldom(), without_closed_stderr():
        yield


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Compiling makes millions of objects that stay alive, and the collector would walk over them again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _YOUNG_OBJECTS))
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextmanager
def wrapped_in_this_thread(owner: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """This thread's calls of `owner.name` go to `wrapper`, which gets the original as its first argument."""
    with process_lock:
        usual, ours = getattr(owner, name), threading.get_ident()

        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(usual, *args, **kwargs) if threading.get_ident() == ours else usual(*args, **kwargs)

        with mock.patch.object(owner, name, method):
            yield


class Switch:
    """A change to the whole process that lasts while user code runs. The first user makes it, and the last undoes it.

    The lock is held only for those two moments: a GPU's backward runs in another thread, and may have to compile.
    """

    def __init__(self, change: Callable[[], Iterator[None]]) -> None:
        self._change = contextmanager(change)
        self._undo = ExitStack()
        self._users = 0

    @property
    def is_on(self) -> bool:
        return bool(self._users)

    def __enter__(self) -> None:
        with process_lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with process_lock:
            self._users -= 1
            if not self._users:
                self._undo.close()
