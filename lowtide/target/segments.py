"""Which ops run inside generated code, and which the driver runs itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch

from lowtide.compat.schemas import HigherOrderOperator, OpOverload
from lowtide.graph.cached import remembered
from lowtide.graph.host_scalars import moves_host_scalar
from lowtide.graph.intrinsics import CUT
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import (
    allocates,
    compares_bits,
    is_factory,
    is_heavy,
    is_inlinable,
    is_low_precision,
    is_pointwise,
    is_product,
    is_slice,
)
from lowtide.graph.layers.ports import Collect
from lowtide.graph.ops import info
from lowtide.graph.simplify import escaping
from lowtide.graph.views import views_for
from lowtide.target.devices import target_of

aten = torch.ops.aten

# This many calls on scalars take less time than entering generated code.
_FEW = 8
# A stretch of this many ops takes Inductor several seconds.
_LONG = 64


@dataclass(frozen=True, eq=False)
class Segment:
    """A straight run of ops that is compiled as one graph. Views are repeated in each segment that reads them."""

    ops: tuple[Op, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


@remembered
def is_generated(op: Op) -> bool:
    """Draws stay with the driver, which keeps their order and eager's numbers. So do writes that a pass chose."""
    if not isinstance(op.target, (OpOverload, HigherOrderOperator)) or op.is_random or op.interpreted:
        return False
    if (op.writes and op.target is not aten.copy_.default) or moves_host_scalar(op):
        return False
    has_tensors = bool(op.values) and all(value.dtype for value in (*op.operands, *op.values))
    return has_tensors and not any(value.dtype and value.dtype.is_complex for value in (*op.operands, *op.values))


def needs_compiling(op: Op) -> bool:
    """Inductor's own ops have only reference code outside it, which makes temporaries that the model does not know."""
    return info(op).needs_compiling


def segmented(graph: Graph) -> list[Op | Segment]:
    """The graph as a sequence of segments and of ops for the driver, without its views: see `views_for`."""
    runs: list[Op | list[Op]] = []
    rounded = _compared_in_16_bits(graph)
    for op in graph.ops:
        if op.is_view:
            continue
        # Inductor drops a clone, taking every write to come last.
        is_snapshot = op.target is aten.clone.default and graph.root(op.args[0]) in graph.written
        if is_snapshot or op in rounded or not is_generated(op) or _is_part_of_a_global_norm(graph, op):
            runs.append(op)
        elif runs and isinstance(runs[-1], list):
            runs[-1].append(op)
        else:
            runs.append([op])
    runs = [piece for run in runs for piece in (_around_repeats(run) if isinstance(run, list) else [run])]
    read_later = set(map(graph.base, graph.returned))
    steps: list[Op | Segment] = []
    for run in reversed(runs):
        ops = run if isinstance(run, list) else [run]
        if isinstance(run, list) and _gains_from_fusion(run):
            steps.append(_segment(graph, run, read_later))
        else:
            steps += reversed(ops)
        read_later.update(graph.base(value) for op in ops for value in op.operands)
    return steps[::-1]


def _around_repeats(run: list[Op]) -> list[list[Op]]:
    """A long stretch between two matmuls that comes again, such as each layer's scan, gets a segment of its own.

    Those segments share their code, and little could have been fused across a matmul.
    """
    if len(run) < 2 * _LONG:
        return [run]
    stretches = [list(ops) for _, ops in groupby(run, is_heavy)]
    kinds = [tuple(op.target for op in ops) if len(ops) >= _LONG and not is_heavy(ops[0]) else () for ops in stretches]
    is_repeated = [bool(kind) and kinds.count(kind) > 1 for kind in kinds]
    pieces = groupby(zip(stretches, is_repeated, strict=True), lambda pair: pair[1])
    return [[op for ops, _ in piece for op in ops] for _, piece in pieces]


def _compared_in_16_bits(graph: Graph) -> set[Op]:
    """A generated kernel keeps these results in float32, where they equal no maximum that was stored in 16 bits.

    What crosses the cut is stored anyway, and each half must get the segments that it has in the whole graph.
    """
    found = set()
    for op in filter(compares_bits, graph.ops):
        for value in filter(is_low_precision, op.operands):
            if (maker := graph.producer.get(graph.base(value))) and is_pointwise(maker):
                between = graph.ops[graph.position[maker] : graph.position[op]]
                found |= set() if any(each.target is CUT for each in between) else {maker}
    return found


def _is_part_of_a_global_norm(graph: Graph, op: Op) -> bool:
    """On a CPU, ATen's float32 norm of millions of elements is off in the fourth digit.

    A generated kernel would be closer to the truth, and would move every clipped update away from eager's by that much.
    """
    is_norm = op.target is aten.linalg_vector_norm.default and op.result.numel == 1
    if not is_norm or not target_of(op.result.device).is_cpu:
        return False
    while len(users := graph.users[op.result]) == 1 and (users[0].is_view or isinstance(users[0].target, Collect)):
        op = users[0]
    return any(user.name in ("cat", "stack") for user in users)


def _gains_from_fusion(run: list[Op]) -> bool:
    """Whether it is worth a compilation, which takes seconds."""
    if any(map(needs_compiling, run)):
        return True
    if all(value.numel == 1 and target_of(value.device).is_cpu for op in run for value in (*op.operands, *op.values)):
        return False  # such as an optimizer's bias corrections
    fusible = [op for op in run if not is_product(op) and not is_factory(op) and not op.writes]
    if len(fusible) == 1 and not any(op.writes or is_factory(op) for op in run):
        return False
    return len(fusible) > _FEW or any(value.numel != 1 for op in fusible for value in (*op.operands, *op.values))


def _segment(graph: Graph, run: list[Op], read_later: set[Value]) -> Segment:
    inside = {value for op in run for value in op.values}
    written = {graph.root(value) for op in run for value in op.writes}
    ops: list[Op] = []
    inputs: dict[Value, None] = {}
    defined = set(inside)
    for op in run:
        for operand in op.operands:
            entry = _entry(graph, operand, inside, written)
            if entry not in inside:
                inputs[entry] = None
                defined.add(entry)
        ops += [*views_for(graph, op.operands, defined), op]
    outputs = [value for op in run for value in op.values if value in read_later or op.is_ordered]
    return Segment(tuple(ops), tuple(inputs), tuple(outputs))


def _entry(graph: Graph, value: Value, inside: set[Value], written: set[Value]) -> Value:
    """The value through which `value` reaches the segment: its base, or the last slice of it."""
    base = graph.base(value)
    if base in inside or graph.root(base) in written:
        return base
    chain: list[tuple[Op, Value]] = []
    while value is not base:
        chain.append((graph.producer[value], value))
        value = graph.producer[value].args[0]
    if any(op.name == "as_strided" for op, _ in chain):  # it counts from the start of the storage
        return base
    # Terms of equal structure differ in which slice they read. With the slice taken outside, they share their code.
    return next((view for op, view in chain if is_slice(op)), base)


def written_through(graph: Graph) -> set[Value]:
    """Results that Inductor may make in the very input that they are copied to, as it does for a scatter."""
    sources = [graph.base(op.args[1]) for op in graph.ops if op.target is aten.copy_.default and len(op.operands) == 2]
    return {value for value in sources if (maker := graph.producer.get(value)) and not is_pointwise(maker)}


def donations(graph: Graph, parts: Sequence[Op | Segment], owned: Collection[Value]) -> dict[Segment, tuple[int, ...]]:
    """For each segment, the inputs whose memory it may overwrite: it is ours, and nothing reads it later."""
    ours = {*owned, *(value for op in graph.ops if allocates(op) and op.target is not CUT for value in op.values)}
    read_later = set(map(graph.root, escaping(graph))) | written_through(graph)
    donated = {}
    for part in reversed(parts):
        roots = [graph.root(value) for value in (part.inputs if isinstance(part, Segment) else part.operands)]
        if isinstance(part, Segment):
            # The sizes that results could take over. Without a match, donating would only make equal segments differ.
            wanted = {(value.numel, value.dtype) for op in part.ops if is_inlinable(op) for value in op.values}
            shared = {root for root, count in Counter(roots).items() if count > 1}
            written = {graph.root(value) for op in part.ops for value in op.writes}
            donated[part] = tuple(
                index
                for index, (value, root) in enumerate(zip(part.inputs, roots, strict=True))
                if root in ours
                and not (root in read_later or root in shared or root in written)
                and (value.numel, value.dtype) in wanted
                and value.numel == root.numel != 1
                and value.is_dense(graph.sizes)
            )
        read_later.update(roots)
    return donated
