"""A segment as generated kernels, compiled when it first runs and shared by all segments of equal content."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from lowtide.cache.environment import environment
from lowtide.cache.keys import require_versioned
from lowtide.compat.allocator import ask_first
from lowtide.compat.footprint import Event, allocation_tracer
from lowtide.compat.inductor import (
    caller_of,
    compile_kernels,
    finish_compiling,
    inductor_decompositions,
    inductor_settings,
)
from lowtide.compat.layouts import shifted, with_strides
from lowtide.compat.symbolic import Scope, evaluate_traced, undisturbed
from lowtide.compat.threads import with_callers_settings
from lowtide.errors import survive
from lowtide.execute.arena import next_slot
from lowtide.execute.codegen import Code
from lowtide.execute.layouts import Declared, declared_layouts, is_costly_to_align, laid_out_as, misaligned
from lowtide.execute.receipts import cached_kernels
from lowtide.graph.ir import Value, leaves
from lowtide.graph.sizes import Shape, Sizes, concrete, dense_strides, evaluate, is_symbolic, symbols_in
from lowtide.graph.tiles import EDGES
from lowtide.progress import progress
from lowtide.target.kernels import inlining_of
from lowtide.target.scratch import scratch_of_call
from lowtide.target.segments import Segment

counts: Counter[str] = Counter()

_shared: dict[Any, Kernels] = {}
_REMEMBERED_SEGMENTS = 1024
_REMEMBERED_SHAPES = 1024


def kernels_for(segment: Segment, donated: tuple[int, ...], strict: bool) -> Kernels:
    code = Code(segment.inputs, segment.ops, segment.outputs)
    types = tuple((value.shape, value.dtype, value.device) for value in segment.inputs)
    layouts = declared_layouts(segment)
    key = (
        code.key,
        types,
        layouts,
        donated,
        strict,
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        _has_replicas(),
    )
    if len(_shared) >= _REMEMBERED_SEGMENTS:
        del _shared[next(iter(_shared))]
    try:
        return _shared.get(key) or _shared.setdefault(key, Kernels(segment, code, donated, strict))
    except TypeError:  # a constant without a hash
        return Kernels(segment, code, donated, strict)


def _has_replicas() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def footprint_of(segment: Segment, donated: tuple[int, ...], sizes: Sizes, *, strict: bool) -> list[Event] | None:
    return kernels_for(segment, donated, strict).footprint([concrete(x.stride, sizes) for x in segment.inputs], sizes)


class _Call(NamedTuple):
    """All that decides which code serves a call. `misaligned` are positions among the inputs."""

    sizes: tuple[int, ...]
    strides: tuple[Shape, ...]
    misaligned: tuple[int, ...]


@dataclass
class _Variant:
    """A segment's compiled code for one pattern of input strides and alignment.

    `strides` are formulas in the sizes. A stride with no formula has its own symbol, and `free` says which input and
    dimension to read it from. The code reads the `unaligned` inputs in place. Inductor copies any other misaligned
    input.
    """

    strides: list[Shape]
    free: dict[sympy.Symbol, tuple[int, int]]
    unaligned: set[int]
    conditions: list[Any]
    run: Callable[[list[Any], Sizes], Sequence[Any]]
    trace: Callable[[list[Any], Sizes], list[Event]] | None = None
    footprints: dict[Any, list[Event] | None] = field(default_factory=dict)

    def bind(self, strides: Sequence[Shape], sizes: Sizes) -> Sizes | None:
        sizes = {**sizes, **{symbol: strides[index][dim] for symbol, (index, dim) in self.free.items()}}
        fits = all(evaluate(condition, sizes) for condition in self.conditions)
        return (
            sizes if fits and all(concrete(a, sizes) == b for a, b in zip(self.strides, strides, strict=True)) else None
        )


class _Choice(NamedTuple):
    variant: _Variant
    sizes: Sizes
    outputs: list[Declared]


class Kernels:
    def __init__(self, segment: Segment, code: Code, donated: tuple[int, ...], strict: bool) -> None:
        self._inputs, self._code, self._donated, self._strict = segment.inputs, code, donated, strict
        self._inlining, self._outputs = inlining_of(segment), declared_layouts(segment)
        devices = [value.device for op in segment.ops for value in op.values]
        self._device = next((device for device in devices if device.type != "cpu"), devices[0])
        shapes = [*(value.shape for value in segment.inputs), *self._outputs]
        self._symbols = sorted(symbols_in(leaves([shapes, [(op.args, op.kwargs) for op in segment.ops]])), key=str)
        self._variants: list[_Variant] = []
        self._generated: list[Any] = []
        self._in_arena = False
        self._chosen: dict[_Call, _Choice] = {}

    def __call__(self, inputs: list[Any], sizes: Sizes) -> Sequence[Any]:
        offset = () if self._device.type == "cpu" else misaligned(inputs)
        # A plain tuple finds a `_Call`, and is quicker to make.
        key: Any = tuple(map(sizes.__getitem__, self._symbols)), tuple(map(Tensor.stride, inputs)), offset
        variant, bound, outputs = self._chosen.get(key) or self._choose(_Call(*key))
        return list(map(laid_out_as, variant.run(inputs, bound), outputs))

    def asking_the_arena(self) -> Kernels:
        """Make the generated code ask the arena, if there is one, for each buffer. This slows every caller a little."""
        self._in_arena = True
        for generated in self._generated:
            ask_first(generated, next_slot)
        return self

    def footprint(self, strides: Sequence[Shape], sizes: Sizes) -> list[Event] | None:
        """What a call would allocate and free, in order. This compiles the segment."""
        key = _Call(tuple(sizes[symbol] for symbol in self._symbols), tuple(strides), ())
        variant, bound, _ = self._chosen.get(key) or self._choose(key)
        if key not in variant.footprints:
            pairs = zip(self._inputs, strides, strict=True)
            try:
                metas = [
                    torch.empty_strided(concrete(x.shape, bound), s, dtype=x.dtype, device="meta") for x, s in pairs
                ]
                variant.footprints[key] = variant.trace and variant.trace(metas, bound)
            except Exception:  # A library call has no meta kernel, so the memory model's estimate is used.
                variant.footprints[key] = None
        return variant.footprints[key]

    def _choose(self, key: _Call) -> _Choice:
        sizes, strides = dict(zip(self._symbols, key.sizes, strict=True)), key.strides
        unaligned = {at for at in key.misaligned if is_costly_to_align(self._inputs[at], strides[at], sizes)}
        for variant in self._variants:
            if unaligned <= variant.unaligned and (bound := variant.bind(strides, sizes)) is not None:
                break
        else:
            # A loop's shards can be misaligned in every combination. Compile for all seen so far, not once for each.
            unaligned = unaligned and unaligned.union(*(each.unaligned for each in self._variants))
            variant, bound = self._compile(strides, unaligned, sizes)
            self._variants.append(variant)
        if len(self._chosen) >= _REMEMBERED_SHAPES:
            self._chosen.clear()
        self._chosen[key] = _Choice(variant, bound, [each.at(partial(evaluate, sizes=sizes)) for each in self._outputs])
        return self._chosen[key]

    @with_callers_settings
    def _compile(
        self, actual: Sequence[Shape], unaligned: set[int], sizes: dict[sympy.Symbol, int]
    ) -> tuple[_Variant, Sizes]:
        free: dict[sympy.Symbol, tuple[int, int]] = {}
        strides = []
        for index, value in enumerate(self._inputs):
            general = list(_general_strides(value, actual[index], sizes))
            for dim in (dim for dim, stride in enumerate(general) if stride is None):
                general[dim] = sympy.Symbol(f"stride{index}_{dim}", integer=True, positive=True)
                free[general[dim]], sizes[general[dim]] = (index, dim), actual[index][dim]
            strides.append(tuple(general))
        # A GPU's reductions are tuned by the clock, and round as their blocks fall. Replicas that each take the norm of
        # the same gradients must get the same bits, or their weights drift apart.
        untimed = {"deterministic": True} if self._device.type != "cpu" and _has_replicas() else {}
        try:
            with undisturbed(), inductor_settings(**untimed), progress("lowtide: generating kernels"):
                # A plan's tiles have one size, and convolutions compile several times as fast with that known.
                scope = Scope(sizes, fixed=EDGES)
                return _Variant(strides, free, unaligned, *self._generate(scope, strides, unaligned)), sizes
        except Exception as error:
            survive(error, "Inductor", "That part runs as ATen calls", strict=self._strict)
            return _Variant(strides, free, unaligned, [], self._code.compile()), sizes

    def _generate(
        self, scope: Scope, strides: list[Shape], unaligned: set[int]
    ) -> tuple[list[Any], Callable[..., Any], Callable[..., Any]]:
        symbols = [symbol for symbol, number in scope.numbers.items() if type(number) is not int]
        describe = partial(self._description, symbols, strides, unaligned)
        generated, conditions = cached_kernels(describe, scope, lambda: self._lower(scope, symbols, strides, unaligned))
        self._generated.append(generated)
        if self._in_arena:
            ask_first(generated, next_slot)
        return conditions, *self._callers(generated, symbols)

    def _description(self, symbols: list[sympy.Symbol], strides: list[Shape], unaligned: set[int]) -> tuple[Any, ...]:
        """All that `_lower` depends on."""
        for constant in self._code.key:
            require_versioned(constant)
        types = [(value.shape, value.dtype, value.device) for value in self._inputs]
        call = symbols, types, strides, unaligned, self._outputs, self._donated
        return self._code.key, call, self._inlining, environment([self._device], "inductor")

    def _lower(self, scope: Scope, symbols: list[sympy.Symbol], strides: list[Shape], unaligned: set[int]) -> Any:
        counts["compiled"] += 1
        calls = self._code.compile(evaluate_traced)

        def segment(*args: Any) -> tuple[Any, ...]:
            numbers = scope.numbers | dict(zip(symbols, args, strict=False))
            results = calls(list(args[len(symbols) :]), numbers)
            wanted = [each.at(lambda x: evaluate_traced(x, numbers) if is_symbolic(x) else x) for each in self._outputs]
            return tuple(with_strides(x, each.stride) for x, each in zip(results, wanted, strict=True))

        tensors = [scope.tensor(x.shape, s, x.dtype, x.device) for x, s in zip(self._inputs, strides, strict=True)]
        tensors = [shifted(tensor) if at in unaligned else tensor for at, tensor in enumerate(tensors)]
        examples = [*map(scope.number, symbols), *tensors]
        module = scope.trace(segment, examples, inductor_decompositions())
        donated = [len(symbols) + index for index in self._donated]
        return compile_kernels(module, examples, scope, donated, self._inlining)

    def _callers(self, generated: Any, symbols: list[sympy.Symbol]) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """One function that runs the code, and one that traces its allocations."""
        is_built, call = cache(lambda: self._wait_for(generated)), caller_of(generated)
        in_aten = cache(self._code.compile)

        def run(inputs: list[Any], sizes: Sizes) -> Sequence[Any]:
            if not is_built():
                return in_aten()(inputs, sizes)
            inputs[:0] = map(sizes.__getitem__, symbols)
            return call(inputs)

        tracer = cache(lambda: allocation_tracer(generated, partial(scratch_of_call, self._device)))

        def trace(inputs: list[Any], sizes: Sizes) -> list[Event]:
            inputs[:0] = [sizes[symbol] for symbol in symbols]
            return [x if x.input is None else x._replace(input=x.input - len(symbols)) for x in tracer()(inputs)]

        return run, trace

    @with_callers_settings
    def _wait_for(self, generated: Any) -> bool:
        try:
            with progress("lowtide: compiling kernels"):
                finish_compiling(generated)
        except Exception as error:
            survive(error, "Inductor", "That part runs as ATen calls", strict=self._strict)
            return False
        return True


def _general_strides(value: Value, actual: Shape, sizes: Sizes) -> Shape:
    """Formulas for the strides that were seen, so that other sizes reuse the code. None where there is no formula."""
    if not sizes or (concrete(value.stride, sizes) == actual if symbols_in(value.stride) <= set(sizes) else False):
        return value.stride if sizes else actual
    order = sorted(range(value.rank), key=lambda dim: -actual[dim])
    dense = dense_strides([size if stride else 1 for size, stride in zip(value.shape, actual, strict=True)], order)
    return tuple(
        formula if evaluate(formula, sizes) == stride else stride if stride < 2 else None
        for formula, stride in zip(dense, actual, strict=True)
    )
