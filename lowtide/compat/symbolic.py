"""Fake tensors and symbolic sizes, apart from whatever Dynamo is tracing."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

from lowtide.compat.threads import compiling

SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def python_source(expression: sympy.Basic) -> tuple[str, dict[str, Any]]:
    """Python source for `expression`, and the globals that it needs."""
    return PythonPrinter().doprint(expression), {"math": math, "torch": torch}


def evaluate_traced(expression: sympy.Basic, sizes: Mapping[sympy.Symbol, Any]) -> Any:
    """Evaluate on symbolic numbers without fixing their values, as `max` or `math.sqrt` would."""
    if isinstance(expression, sympy.Symbol):
        return sizes[expression]
    return sympy_interp(PythonReferenceAnalysis, dict(sizes), expression)


def expression_of(number: Any) -> Any:
    """The sympy form of a symbolic number, or its plain value if it has only one."""
    if not isinstance(number, SYMBOLIC_NUMBERS):
        return number
    expression = number.node.expr
    return expression if expression.free_symbols else number.node.pytype(expression)


def hint_of(size: Any) -> int:
    """The value that a size had as it was traced, without a guard. 0 if it depends on data."""
    return size if isinstance(size, int) else size.node.hint or 0


def hints_of(examples: Sequence[Any]) -> dict[sympy.Symbol, int]:
    """The value that each symbol in these tensors and numbers had while they were traced."""
    hints: dict[sympy.Symbol, int] = {}
    for example in examples:
        for size in (*example.shape, *example.stride()) if isinstance(example, torch.Tensor) else (example,):
            if isinstance(size, torch.SymInt):
                symbols = sorted(size.node.expr.free_symbols, key=str)
                hints |= {symbol: int(symbol.xreplace(_hints_in(size.node.shape_env))) for symbol in symbols}
    return hints


def _hints_in(shape_env: Any) -> Any:
    return shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val


@contextmanager
def undisturbed() -> Iterator[None]:
    """Compile as if from a fresh thread: the caller's modes, autocast and hooks are about its tensors, not ours."""
    with (
        compiling(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
        tracing(None),
        without_function_modes(),
    ):
        yield


@contextmanager
def without_function_modes() -> Iterator[None]:
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with torch._C._EnableTorchFunction():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


class Scope:
    """Fake tensors over the given symbols. Tracing may assume things about them: `conditions` says what.

    The symbols in `fixed` are traced as the numbers that they are now.
    """

    def __init__(self, sizes: Mapping[sympy.Symbol, int], fixed: Collection[sympy.Symbol] = ()) -> None:
        self.sizes = dict(sizes)
        self.shape_env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.shape_env, allow_non_fake_inputs=True)
        self.traces: dict[Any, Any] = {}  # for those who trace the same thing many times
        self.numbers: dict[sympy.Symbol, Any] = {}
        for index, (symbol, size) in enumerate(sizes.items()):
            source = ConstantSource(f"size{index}")
            is_free = size >= 2 and symbol not in fixed
            inner = self.shape_env.create_symbol(size, source, DimDynamic.DYNAMIC) if is_free else None
            self.numbers[symbol] = size if inner is None else self.shape_env.create_symintnode(inner, hint=size)
        self._outer = {number.node.expr: symbol for symbol, number in self.numbers.items() if type(number) is not int}

    def inner(self, sizes: Mapping[sympy.Symbol, int]) -> Scope:
        """The scope of a loop's body. Equal loops share one, and so share what was traced in it."""
        if (key := (Scope, *sizes.items())) not in self.traces:
            self.traces[key] = Scope(sizes)
        return self.traces[key]

    def number(self, size: Any) -> Any:
        return evaluate_traced(size, self.numbers) if isinstance(size, sympy.Basic) else size

    def expression(self, number: Any) -> Any:
        expression = expression_of(number)
        return expression.xreplace(self._outer) if isinstance(expression, sympy.Basic) else expression

    def tensor(self, shape: Sequence[Any], stride: Sequence[Any], dtype: Any, device: torch.device) -> torch.Tensor:
        shape, stride = [self.number(size) for size in shape], [self.number(size) for size in stride]
        with self.mode:
            return torch.empty_strided(shape, stride, dtype=dtype, device=device)

    def trace(
        self, function: Callable[..., Any], inputs: Sequence[Any], decompositions: Mapping[Any, Any] | None = None
    ) -> torch.fx.GraphModule:
        with self.mode, enable_python_dispatcher():
            return make_fx(function, decompositions, _allow_non_fake_inputs=True)(*inputs)

    @contextmanager
    def as_tracing_context(self) -> Iterator[TracingContext]:
        with tracing(TracingContext(self.mode)) as context:
            assert context is not None
            yield context

    def conditions(self) -> list[sympy.Basic]:
        # torch traces 0 and 1 as constants, and assumes that every symbol is neither.
        ranges = [sympy.Eq(s, size) if type(size) is int else sympy.Ge(s, 2) for s, size in self.numbers.items()]
        return [*ranges, *(guard.expr.xreplace(self._outer) for guard in self.shape_env.guards)]
