"""Much of the state of torch's compilers belongs to the process. This keeps one thread's use of it from the others."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, Generic, TypeVar

from torch._dynamo import eval_frame
from torch._dynamo.convert_frame import compile_lock
from torch.fx import Tracer, _symbolic_trace

from lowtide.compat.autograd import is_in_backward

T = TypeVar("T")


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
        is_autograds = is_in_backward() and isinstance(threading.current_thread(), threading._DummyThread)
        settings = reversed(list(self._settings.values()))
        return next((value for owner, value in settings if is_autograds or owner == threading.get_ident()), None)


# While it is true, compiled code runs as written. `torch.compiler.set_stance` would do that to every thread.
forced_eager: PerThread[bool] = PerThread()
_is_compiling: PerThread[bool] = PerThread()


@contextmanager
def compiling() -> Iterator[None]:
    """Take turns with every other compilation, as Dynamo does: tracers, patches and configs are shared."""
    with compile_lock, _is_compiling.set_to(True):
        yield


def _unless_forced_eager(callback_from_stance: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda callback: None if forced_eager.get() else callback_from_stance(callback)


def _with_a_flag_of_its_own(trace: Any) -> Any:
    """`Tracer.trace` sets a global at which every thread's compiled calls raise. Its twin sets it in a copy."""
    twin = FunctionType(trace.__code__, dict(trace.__globals__), argdefs=trace.__defaults__, closure=trace.__closure__)

    @functools.wraps(trace)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (twin if _is_compiling.get() else trace)(*args, **kwargs)

    return choose


eval_frame._callback_from_stance = _unless_forced_eager(eval_frame._callback_from_stance)  # type: ignore[assignment]
if hasattr(_symbolic_trace, "_is_fx_tracing_flag"):  # from torch 2.14 each thread has its own
    Tracer.trace = _with_a_flag_of_its_own(Tracer.trace)  # type: ignore[method-assign]
