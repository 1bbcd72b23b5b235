"""Runs an optimizer's Python, and decides at each op whether the stretch so far must run first."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowtide.capture.stretches.calls import Call, can_wait
from lowtide.capture.stretches.extensions import hides_an_extension
from lowtide.capture.stretches.programs import Programs
from lowtide.capture.stretches.stretch import Stretch
from lowtide.compat.autograd import current_backward
from lowtide.compat.dispatch import OpOverload, TorchDispatchMode
from lowtide.compat.schemas import OpOverloadPacket
from lowtide.compat.subclass import composite_kernel
from lowtide.compat.unfilled import exposes_memory, is_under_a_mode, needs_earlier_ops, outside_the_recording
from lowtide.execute.failures import note_partial_update
from lowtide.origins import users_line
from lowtide.remarks import Refusal, note_refusal

aten = torch.ops.aten

# Each call looks at all the inputs so far, and a long graph is slow to compile.
_MOST_CALLS = 256
# A stretch starts at a tensor with this share of the largest weight's elements.
_LEAST_SHARE = 1 / 8
# On single numbers that the stretch does not hold, these may overtake it.
_MAKE_OR_READ_A_NUMBER = (aten.scalar_tensor.default, aten.lift_fresh.default, aten._local_scalar_dense.default)
_CONVERSIONS = (Tensor.__float__, Tensor.__int__, Tensor.__bool__)


def can_record() -> bool:
    """The recorder needs Python's one profiling hook, and would hide ops from another mode."""
    return sys.getprofile() is None and not is_under_a_mode()


class Recorder(TorchDispatchMode):
    """The dispatcher shows it ops. The profiling hook shows it C functions, which may use a tensor without one."""

    supports_higher_order_operators = True

    def __init__(self, programs: Programs, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self._programs, self._weights = programs, weights
        self._stretch, self._contexts = Stretch(), ExitStack()
        self._backward = current_backward()
        self._least_elements = _LEAST_SHARE * max((each.numel() for each in weights), default=0)
        self._is_exposed = False
        self._examined: dict[int, CodeType] = {}  # by identity: code that Dynamo has rewritten may not hash

    def call(self, step: Callable[[Any, dict[str, Any]], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._programs.begin_step()
        args, kwargs = tuple(map(self._unrecorded, args)), {key: self._unrecorded(kwargs[key]) for key in kwargs}
        try:
            self._start()
            return step(args, kwargs)
        finally:
            self._stop()

    def _start(self) -> None:
        unfused = torch.jit.optimized_execution(False)  # TorchScript's fused kernels pass the dispatcher by
        for context in (unfused, self, _BeforeHiddenReads(self._run_stretch), _profiling(self._watch)):
            self._contexts.enter_context(context)

    def _stop(self) -> None:
        self._contexts.close()
        self._run_stretch()

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._stretch.statements and self._is_narrow(args):
            return op(*args, **kwargs)
        hook = sys.getprofile()
        sys.setprofile(None)  # it would see lowtide's own calls
        try:
            if torch.is_inference_mode_enabled() and isinstance(op, OpOverload) and (kernel := composite_kernel(op)):
                with self:  # autograd, which would have taken the op apart, is off
                    return kernel(*args, **kwargs)
            return self._add_or_run(op, args, kwargs)
        finally:
            sys.setprofile(hook)

    def _is_narrow(self, args: Any) -> bool:
        """Recording an op takes far longer than calling it, and only the largest weights' temporaries make the peak."""
        for each in args:
            if isinstance(each, Tensor) and each.numel() >= self._least_elements:
                return False
        return not (args and isinstance(args[0], list))

    def _add_or_run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        is_open = isinstance(op, OpOverload) and not self._is_exposed and current_backward() == self._backward
        if is_open and (can_wait(op) or op in _MAKE_OR_READ_A_NUMBER):
            call = Call(op, args, kwargs)
            is_on_numbers = call.layouts is not None and all(each.numel() == 1 for each in call.tensors)
            if is_on_numbers and not self._stretch.touches(call):
                return op(*args, **kwargs)
            if can_wait(op) and (results := call.results()) and self._makes_room_for(call):
                return self._stretch.add(call, results, users_line())
        self._run_stretch()
        return op(*args, **kwargs)

    def _makes_room_for(self, call: Call) -> bool:
        """A stretch ends where the code frees one of its inputs. So it never holds what eager would not."""
        if not all(each.untyped_storage().resizable() for each in call.tensors):
            self._refuse("an op on memory that NumPy or a file may share runs as written")
            return False
        stretch = self._stretch
        if len(stretch.statements) >= _MOST_CALLS or stretch.holds_freed_memory() or not stretch.accepts(call):
            self._run_stretch()
            return self._stretch.accepts(call)
        return True

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and needs_earlier_ops(function):
            sys.call_tracing(self._run_stretch, ())  # Dynamo ignores the frames that a hook starts
            if exposes_memory(function) and not self._is_exposed:
                self._is_exposed = True
                self._refuse(f"after {function.__name__}(), the rest of the update runs as written")
        elif event == "call" and id(frame.f_code) not in self._examined:
            self._examined[id(frame.f_code)] = frame.f_code
            if not self._is_exposed and hides_an_extension(frame):
                sys.call_tracing(self._run_stretch, ())
                self._is_exposed = True
                self._refuse(f"from {frame.f_code.co_name}() on, the update runs as written: it names a C extension")

    def _run_stretch(self) -> None:
        if not self._stretch.statements:
            return
        stretch, self._stretch = self._stretch, Stretch()
        try:
            with _profiling(None), outside_the_recording(), torch.no_grad():
                stretch.run(self._programs.run, self._weights)
        except Exception as error:
            note_partial_update(error)
            raise

    def _refuse(self, reason: str) -> None:
        note_refusal(Refusal("capture", reason, str(users_line() or "")))

    def _unrecorded(self, closure: Any) -> Any:
        """A closure runs a model, which may be compiled itself."""
        if not (inspect.isroutine(closure) or isinstance(closure, partial)):
            return closure

        @wraps(closure)
        def run(*args: Any, **kwargs: Any) -> Any:
            self._stop()
            try:
                return closure(*args, **kwargs)
            finally:
                self._start()

        return run


class _BeforeHiddenReads(TorchFunctionMode):
    """The dispatcher's modes miss the reads of `torch.Tensor([a, b])`, and those of a composite op in C++."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        super().__init__()
        self._prepare = prepare

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _CONVERSIONS or _is_custom_op(function):
            self._prepare()
        return function(*args, **kwargs or {})


def _is_custom_op(function: Any) -> bool:
    return isinstance(function, OpOverload | OpOverloadPacket) and not str(function).startswith("aten.")


@contextmanager
def _profiling(hook: Any) -> Iterator[None]:
    usual = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(usual)
