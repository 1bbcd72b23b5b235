"""Elementwise chains as ATen's fused operators, with every scalar factor folded into one.

    a ± s*b      ->  add(a, b, alpha=±s)           a ± s*b*c  ->  addcmul(a, b, c, value=±s)
    a + s*(b-a)  ->  lerp(a, b, s)                 a ± s*b/c  ->  addcdiv(a, b, c, value=±s)

`s` is any product of constants and of host tensors with no dimensions, wherever they stand among the factors. Terms
are never merged: `p - s*(u + d*p)` as `(1 - s*d)*p - s*u` would round `1 - s*d` the same way at every step.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowtide.graph.intrinsics import CUT
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.simplify import escaping, without_dead_code
from lowtide.proposals import Candidate, Context, Proposal, summary
from lowtide.stages import register_pass
from lowtide.target.devices import target_of

aten = torch.ops.aten

_HOST = torch.device("cpu")
_SIGNS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_MULTIPLY, _DIVIDE = (aten.mul.Tensor, aten.mul.Scalar), (aten.div.Tensor, aten.div.Scalar)
_FUSED = {aten.mul.Tensor: aten.addcmul.default, aten.div.Tensor: aten.addcdiv.default}


@dataclass(frozen=True)
class Scale:
    constant: float = 1.0
    above: tuple[Value, ...] = ()
    below: tuple[Value, ...] = ()

    def __mul__(self, other: Scale) -> Scale:
        return Scale(self.constant * other.constant, self.above + other.above, self.below + other.below)

    def inverse(self) -> Scale:
        return Scale(1 / self.constant, self.below, self.above)


ONE = Scale()


@dataclass(frozen=True)
class Term:
    """`scale * factors[0]`, or `scale * combine(*factors)`."""

    scale: Scale
    factors: tuple[Value, ...]
    combine: Any = None

    def times(self, scale: Scale) -> Term:
        return replace(self, scale=self.scale * scale)


@register_pass(group="late")
def fuse_chain(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    if context.options.executor != "aten":
        return  # a generated kernel takes the whole chain at once
    graph, reader = candidate.graph, _Reader(candidate.graph)
    if fused := {op: ops for op in graph.ops if reader.is_candidate(op) and (ops := _fuse(reader, op))}:
        sites = [(f"{ops[-1].name} on {op.result.describe(graph.sizes)}", op.origin) for op, ops in fused.items()]
        yield Proposal(without_dead_code(graph.replacing(fused)), [summary("fuse_chain", sites)])


def _fuse(reader: _Reader, addition: Op) -> list[Op] | None:
    weights = ONE, Scale(_SIGNS[addition.target] * addition.named["alpha"])
    terms = [
        reader.term(operand, addition).times(weight) for operand, weight in zip(addition.args, weights, strict=True)
    ]
    if all(term.factors == (operand,) for term, operand in zip(terms, addition.args, strict=True)):
        return None
    if not all(_is_representable(term.scale.constant) for term in terms):
        return None
    # The fused op takes one term as a finished tensor. Pick the term that needs no buffer besides the result's.
    side = min((0, 1), key=lambda side: reader.cost(terms[side], addition))
    base, term = terms[side], terms[1 - side]
    out = _Writer(addition.result)
    start = addition.args[side] if weights[side] == ONE and base.combine is None else out.term(base)
    if term.combine is not None:
        out.emit(_FUSED[term.combine], start, *term.factors, value=out.number(term.scale))
    elif end := reader.interpolated(start, term, addition):
        out.emit(aten.lerp.Scalar, start, end, term.scale.constant)
    else:
        out.emit(aten.add.Tensor, start, term.factors[0], alpha=out.number(term.scale))
    return [*out.ops[:-1], out.ops[-1].but(results=addition.results)]


def _is_representable(constant: float) -> bool:
    return torch.finfo(torch.float32).tiny < abs(constant) < torch.finfo(torch.float32).max


class _Reader:
    """Takes operands apart into terms, through ops that nothing else reads."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.visible = graph, set(escaping(graph))
        self.cuts = [index for index, op in enumerate(graph.ops) if op.target is CUT]
        self.writes: dict[Value, list[int]] = defaultdict(list)
        for index, op in enumerate(graph.ops):
            for value in op.writes:
                self.writes[graph.root(value)].append(index)

    def is_candidate(self, op: Op) -> bool:
        if op.target not in _SIGNS or type(op.named["alpha"]) not in (int, float) or op.result.numel == 1:
            return False
        # The fused operators would round the scalar to 16 bits, except for bfloat16 on an accelerator.
        dtype, on_host = op.result.dtype, target_of(op.result.device).is_cpu
        precise = dtype in (torch.float32, torch.float64) or (dtype is torch.bfloat16 and not on_host)
        return precise and all(_is_like(operand, op.result) for operand in op.args)

    def term(self, value: Value, addition: Op) -> Term:
        scale, value = self._unscaled(value, addition)
        op = self._private_producer(value, addition)
        if op is not None and op.target is aten.pow.Tensor_Scalar and op.args[1] == 2:
            if _is_like(op.args[0], value):
                return Term(scale, (op.args[0], op.args[0]), aten.mul.Tensor)
        elif op is not None and op.target in _FUSED and all(_is_like(operand, value) for operand in op.args):
            (first, left), (second, right) = (self._unscaled(operand, addition) for operand in op.args)
            return Term(
                scale * first * (second if op.target in _MULTIPLY else second.inverse()), (left, right), op.target
            )
        return Term(scale, (value,))

    def interpolated(self, start: Value, term: Term, addition: Op) -> Value | None:
        """`end` if the term is `w * (end - start)`. From a half upward `lerp` treats infinities differently."""
        op = self._private_producer(term.factors[0], addition)
        if op is None or op.target is not aten.sub.Tensor or op.named["alpha"] != 1 or op.args[1] is not start:
            return None
        small = not (term.scale.above or term.scale.below) and abs(term.scale.constant) < 0.5
        return op.args[0] if small and _is_like(op.args[0], start) else None

    def cost(self, term: Term, addition: Op) -> tuple[int, int]:
        """The cost of computing `term` by itself: whether it needs a new buffer, and then how many kernels it takes."""
        passes = (term.scale != ONE) + (term.combine is not None)
        readers = self.graph.users[addition.result]
        if any(op.target is aten.copy_.default and op.args[0] in term.factors for op in readers):
            return -1, passes  # the result will be copied into that factor's buffer anyway
        dies = any(value in self.graph.producer and len(self.graph.users[value]) == 1 for value in term.factors)
        return int(passes > 0 and not dies), passes

    def _unscaled(self, value: Value, addition: Op) -> tuple[Scale, Value]:
        scale = ONE
        while (op := self._private_producer(value, addition)) and (step := _scaling(op)):
            scale, value = scale * step[0], step[1]
        return scale, value

    def _private_producer(self, value: Value, addition: Op) -> Op | None:
        """The op that defines `value`, if it has one reader and could as well run where the addition does."""
        graph = self.graph
        op = graph.producer.get(value)
        if op is None or op.writes or len(graph.users[value]) > 1 or value in self.visible or value in graph.written:
            return None
        span = graph.position[op], graph.position[addition]
        barriers = [self.cuts, *(self.writes.get(graph.root(operand), []) for operand in op.operands)]
        return op if all(bisect_left(each, span[0]) == bisect_left(each, span[1]) for each in barriers) else None


def _scaling(op: Op) -> tuple[Scale, Value] | None:
    """The scalar and the tensor, if `op` only scales a tensor."""
    if op.target is aten.neg.default:
        return (Scale(-1.0), op.args[0]) if _is_like(op.args[0], op.result) else None
    orders = [op.args, op.args[::-1]] if op.target in _MULTIPLY else [op.args] if op.target in _DIVIDE else []
    for tensor, scalar in orders:
        if _is_like(tensor, op.result) and (scale := _scalar(scalar)):
            return scale if op.target in _MULTIPLY else scale.inverse(), tensor
    return None


def _scalar(operand: Any) -> Scale | None:
    if isinstance(operand, Value):  # only on the host, since reading a device's scalar would wait for the device
        return Scale(above=(operand,)) if operand.is_floating and not operand.rank and operand.device == _HOST else None
    return Scale(float(operand)) if type(operand) in (int, float) and _is_representable(operand) else None


def _is_like(operand: Any, result: Value) -> bool:
    if not isinstance(operand, Value):
        return False
    same_type = (operand.shape, operand.dtype, operand.device) == (result.shape, result.dtype, result.device)
    return same_type and operand.has_strides(result.stride)


class _Writer:
    def __init__(self, like: Value) -> None:
        self.like = like
        self.ops: list[Op] = []

    def emit(self, target: Any, *args: Any, like: Value | None = None, **kwargs: Any) -> Value:
        self.ops.append(call(target, *args, result=(like or self.like).like(), **kwargs))
        return self.ops[-1].result

    def term(self, term: Term) -> Value:
        """Emit the term's ops. The scale comes last, so that it can be applied in place."""
        value = term.factors[0] if term.combine is None else self.emit(term.combine, *term.factors)
        return value if term.scale == ONE else self.emit(aten.mul.Tensor, value, self._tensor(term.scale))

    def number(self, scale: Scale) -> Any:
        value = self._tensor(scale)
        if not isinstance(value, Value):
            return value
        return self.emit(aten._local_scalar_dense.default, value, like=Value("scale", origin=self.like.origin))

    def _tensor(self, scale: Scale) -> Any:
        """Compute the scale with tensors, so that it overflows and divides by zero as the original ops would."""
        if not (scale.above or scale.below):
            return scale.constant
        dtype = torch.float64 if self.like.dtype is torch.float64 else torch.float32
        scalar = Value("scale", dtype=dtype, origin=self.like.origin)
        above, below = (
            [x if x.dtype is dtype else self.emit(aten._to_copy.default, x, dtype=dtype, like=scalar) for x in factors]
            for factors in (scale.above, scale.below)
        )
        if scale.constant != 1 or not above:
            above.append(self.emit(aten.scalar_tensor.default, scale.constant, dtype=dtype, device=_HOST, like=scalar))
        value = above.pop()
        for target, factors in ((aten.mul.Tensor, above), (aten.div.Tensor, below)):
            for factor in factors:
                value = self.emit(target, value, factor, like=scalar)
        return value
