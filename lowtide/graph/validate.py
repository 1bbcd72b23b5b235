"""A check of each pass's result that does not trust the pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from lowtide.graph.checks import is_check, writes_an_input
from lowtide.graph.intrinsics import CUT, Loop, OnDemand, RandomState, cut_of
from lowtide.graph.ir import Graph, Op, Value, leaves
from lowtide.graph.kinds import RESHAPES, factors, is_pointwise, is_product
from lowtide.graph.layers.ports import Pick
from lowtide.graph.simplify import escaping
from lowtide.graph.sizes import Sizes, concrete, evaluate
from lowtide.graph.transfers import transfer_faults


class InvalidGraphError(AssertionError):
    """A pass produced a graph that cannot be what the user wrote."""


def validate(graph: Graph, original: Graph, sound: set[Op] | None = None) -> None:
    """Check `graph`, and that it behaves as `original` does.

    `sound` are ops whose shapes were checked in an earlier graph. This graph's ops are added to them.
    """
    new = [op for op in graph.ops if op not in sound] if sound else graph.ops
    _raise_first(chain(_faults(graph, new), _behaviour(graph, original)))
    if sound is not None:
        sound.update(new)


def validate_alone(graph: Graph) -> None:
    """Check definitions, shapes, transfers and reads of overwritten memory, inside loops too."""
    _raise_first(_faults(graph, graph.ops))


def _raise_first(faults: Iterator[str]) -> None:
    for fault in faults:
        raise InvalidGraphError(fault)


def _faults(graph: Graph, new: Sequence[Op]) -> Iterator[str]:
    yield from _definitions(graph)
    yield from _shapes(new, graph.sizes)
    yield from transfer_faults(graph)
    yield from _stale_reads(graph)
    for body in {op.target.body for op in new if isinstance(op.target, (Loop, OnDemand))}:
        yield from transfer_faults(body)
        yield from _stale_reads(body)


def _definitions(graph: Graph) -> Iterator[str]:
    defined = set(graph.inputs)
    for op in graph.ops:
        if not defined.issuperset(op.operands):
            yield f"{op!r} reads {set(op.operands) - defined} before it is defined"
        if not defined.isdisjoint(op.values):
            yield f"{defined.intersection(op.values)} is defined twice"
        defined.update(op.values)
        if isinstance(op.target, (Loop, OnDemand)):
            yield from _definitions(op.target.body)
    yield from (f"the output {value} is not defined" for value in graph.returned if value not in defined)


def _shapes(ops: Sequence[Op], sizes: Sizes) -> Iterator[str]:
    for op in ops:
        if isinstance(op.target, Loop):
            yield from _shapes(op.target.body.ops, {**op.target.body.sizes, **sizes})
            extent = op.target.done + evaluate(op.target.extent, sizes)
            for operand, dim in zip(op.args, op.target.dims, strict=True):
                if dim is not None and evaluate(operand.shape[dim], sizes) != extent:
                    yield f"{operand} does not have the rows of {op.target}"
        elif not _shapes_agree(op, sizes):
            yield f"the shapes do not agree in {op!r} on {[value.describe() for value in op.operands]}"


def _shapes_agree(op: Op, sizes: Sizes) -> bool:
    if op.target in RESHAPES:
        return evaluate(op.args[0].numel, sizes) == evaluate(op.result.numel, sizes)
    if is_product(op):
        left, right, result = (concrete(value.shape, sizes) for value in (*factors(op), op.result))
        return left[-1] == right[-2] and result == (*left[:-1], right[-1])
    if is_pointwise(op) and op.values:
        result = concrete(op.result.shape, sizes)[::-1]
        shapes = [concrete(value.shape, sizes)[::-1] for value in op.operands]
        return all(size in (1, full) for shape in shapes for size, full in zip(shape, result, strict=False))
    return True


def _stale_reads(graph: Graph) -> Iterator[str]:
    """A value stands for what its memory held when it was defined, so no write may come between that and a read."""
    writes: dict[Value, int] = {}
    defined_after: dict[Value, int] = {}

    def stale(values: tuple[Value, ...]) -> list[Value]:
        return [value for value in values if defined_after.get(value, 0) != writes.get(graph.root(value), 0)]

    for op in graph.ops if graph.written else ():
        if isinstance(op.target, Pick) and op.result in graph.written:
            continue  # it picks an accumulator's memory, whatever that holds
        if op.is_view:
            defined_after.update(dict.fromkeys(op.values, defined_after.get(op.args[0], 0)))
            continue
        # An input that is handed back stands for its memory, whatever that holds by then.
        read = tuple(value for value in op.operands if op.target is not CUT or value not in graph.inputs)
        yield from (f"{op!r} reads {value} after it was overwritten" for value in stale(read) if value not in op.writes)
        for root in map(graph.root, op.writes):
            writes[root] = writes.get(root, 0) + 1
        defined_after.update({value: writes.get(graph.root(value), 0) for value in op.values})
    inputs = set(graph.inputs)
    handed_out = tuple(value for value in escaping(graph) if graph.root(value) not in inputs)
    yield from (f"the output {value} was overwritten" for value in stale(handed_out))


def _behaviour(graph: Graph, original: Graph) -> Iterator[str]:
    if _effects(graph) != _effects(original):
        yield "random draws or other effects were dropped, repeated or reordered"
    if _checks_after_a_write(graph) > _checks_after_a_write(original):
        yield "an input is written ahead of a check"
    if graph.written & set(graph.inputs) != original.written & set(original.inputs):
        yield "other inputs are written than before"
    owners: dict[Value, Value] = {}
    for new, old in zip(_handed_out(graph), _handed_out(original), strict=True):
        if isinstance(old, Value) and isinstance(new, Value):
            if owners.setdefault(graph.root(new), original.root(old)) is not original.root(old):
                yield f"the output {old} now shares memory with another"
            if (concrete(new.shape, graph.sizes), new.dtype) != (concrete(old.shape, graph.sizes), old.dtype):
                yield f"the output {old} changed from {old.describe()} to {new.describe()}"
            if graph.root(new) in graph.inputs and original.root(old) not in original.inputs:
                yield f"the output {old} now shares memory with an input"
        elif isinstance(old, Value) or isinstance(new, Value):
            yield f"the output {old} became {new}"


def _effects(graph: Graph) -> list[object]:
    effects = [op for op in graph.ops if op.is_ordered and not isinstance(op.target, RandomState)]
    # A draw that is freed from its operand is another call, which keeps the name and the shape of what it draws.
    return [
        (op.values[-1].name, op.values[-1].shape) if op.is_random and op.values else (op.target, op.values)
        for op in effects
    ]


def _checks_after_a_write(graph: Graph) -> int:
    first = next((index for index, op in enumerate(graph.ops) if writes_an_input(graph, op)), len(graph.ops))
    return sum(map(is_check, graph.ops[first:]))


def _handed_out(graph: Graph) -> list[object]:
    cut = cut_of(graph)
    return list(leaves((cut.args if cut else (), graph.outputs)))
