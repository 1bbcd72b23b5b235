"""Protects backward from changes that the caller makes to a graph's inputs and outputs after forward.

Eager allows a change to any tensor that it does not save, and autograd never sees a write through `.data` or NumPy. So
if a plan's backward reads such an *exposed* tensor, it must read a copy that forward made, or a loan.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from lowtide.graph.intrinsics import cut_of, eager_reads_of, surroundings_of
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.sizes import dense_strides
from lowtide.proposals import Candidate, Context, Proposal

aten = torch.ops.aten

# A vector up to this size is copied for a repeated op even if eager saves it. A norm saves its bias but never reads it,
# so in eager a write to the bias through `.data` is harmless.
_SMALL_BYTES = 128 << 10


class Exposure:
    """Tells which values need a copy. `unsaved` are the roots that the caller holds and eager does not save."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.unsaved: set[Value] = set()
        self._small: set[Value] = set()
        if (cut := cut_of(graph)) and (reads := eager_reads_of(cut)):
            inputs = [value for value in graph.inputs if value.dtype]
            held = {*inputs, *(graph.root(value) for value in cut.operands if value.dtype)}
            held -= {value for value in inputs if value in graph.written}
            held -= {graph.inputs[position] for position in (*reads.indirect, *surroundings_of(graph).lent)}
            saved = {graph.inputs[position] for position in reads.inputs}
            saved |= {graph.root(cut.args[position]) for position in reads.outputs}
            self.unsaved = held - saved
            self._small = {value for value in inputs if value in held and _is_small_vector(graph, value)}

    def needs_copy(self, value: Value, *, to_repeat: bool) -> bool:
        root = self.graph.root(value)
        return root in self.unsaved or (to_repeat and root in self._small)

    def part_read(self, value: Value) -> Value:
        """The smallest tensor whose copy can provide `value`: `value` itself, or something that it is a view of."""
        chain = [value]
        # `as_strided` addresses the original storage, so it cannot be applied to a copy.
        while (op := self.graph.producer.get(chain[-1])) and op.is_view and op.name != "as_strided":
            chain.append(op.args[0])
        return min(reversed(chain), key=self.graph.nbytes)


def worth_lending(graph: Graph) -> Iterator[int]:
    """The positions of the large exposed inputs from which forward makes a tensor with as many elements."""
    sources = {graph.base(x) for op in graph.ops if not op.is_view for x in op.operands if _is_as_large(op, x)}
    exposed = Exposure(graph).unsaved & sources
    return (at for at, value in enumerate(graph.inputs) if value in exposed and graph.nbytes(value) > _SMALL_BYTES)


def _is_as_large(op: Op, operand: Value) -> bool:
    return not op.origin.backward and any(value.numel == operand.numel for value in op.values)


def copy_exposed(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    if (graph := with_exposed_copied(candidate.graph)) is not candidate.graph:
        yield Proposal(graph, [])


def with_exposed_copied(graph: Graph) -> Graph:
    """Make backward read copies of exposed tensors. Returns `graph` itself if none is needed."""
    if (cut := cut_of(graph)) is None:
        return graph
    exposure, copies, replacements = Exposure(graph), {}, {}
    for op in (op for op in graph.ops[graph.position[cut] + 1 :] if not op.is_view):
        views: list[Op] = []
        renamed: dict[Value, Value] = {}
        for value in (value for value in op.operands if exposure.needs_copy(value, to_repeat=not op.origin.backward)):
            part = exposure.part_read(value)
            if part not in copies:
                copies[part] = copy_of(part, graph)
            taken = {part: copies[part].result}
            views += [view.copied(taken) for view in _views_between(graph, part, value)]
            renamed[value] = taken[value]
        if renamed:
            replacements[op] = [*views, op.reading(renamed)]
    if not copies:
        return graph
    return ordered(without_dead_code(graph.replacing({**replacements, cut: [*copies.values(), cut]})))


def copy_of(value: Value, graph: Graph) -> Op:
    """An op that copies `value`. It is marked for the driver to run, because Inductor would optimise it away."""
    if value.is_dense(graph.sizes):
        copy = call(aten.clone.default, value, result=value.like(name=f"old_{value}"))
    else:
        result = value.like(name=f"old_{value}", stride=dense_strides(value.shape))
        copy = call(aten.clone.default, value, memory_format=torch.contiguous_format, result=result)
    return copy.but(interpreted=True)


def _views_between(graph: Graph, source: Value, view: Value) -> list[Op]:
    return (
        [] if view is source else [*_views_between(graph, source, graph.producer[view].args[0]), graph.producer[view]]
    )


def _is_small_vector(graph: Graph, value: Value) -> bool:
    return value.is_floating and value.is_vector and graph.nbytes(value) <= _SMALL_BYTES
