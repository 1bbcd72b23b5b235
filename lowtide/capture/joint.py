"""AOTAutograd's joint graph as an IR graph, with a cut between forward and backward."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from lowtide.capture.aliases import Sharing, with_sharing
from lowtide.capture.checks import with_explicit_checks
from lowtide.capture.collectives import with_collectives_whole
from lowtide.capture.launches import with_plain_launches
from lowtide.capture.quantised import mark_dequantising
from lowtide.compat.aot import Returns
from lowtide.compat.provenance import checkpoint_of
from lowtide.compat.symbolic import expression_of
from lowtide.graph.from_fx import Reader, UnsupportedGraphError
from lowtide.graph.intrinsics import CUT, Constant, EagerReads
from lowtide.graph.ir import Graph, Op, Value, call, leaves
from lowtide.graph.order import ordered
from lowtide.graph.simplify import simplified
from lowtide.graph.sizes import dense_strides, symbols_in
from lowtide.origins import origin_of
from lowtide.runtime.joint import Joint, Source

aten = torch.ops.aten


def read_joint(
    module: fx.GraphModule,
    returns: Returns | None,
    sharing: Sharing,
    reads: EagerReads | None,
    weights: Collection[int] = (),
    *,
    generates: bool,
) -> Joint:
    """`returns` is None for a graph that needs no backward. `generates` says that Inductor will run parts of it.

    `weights` are the positions of the frozen parameters and the buffers.
    """
    placeholders = list(module.graph.find_nodes(op="placeholder"))
    examples = [node.meta.get("val") for node in placeholders]
    primals = len(placeholders) - (len(returns.with_tangent) if returns else 0)
    symbols = _symbols(examples[:primals])
    reader = Reader(module, set(symbols), origin=origin_of)
    values = [reader.value(node.name, example) for node, example in zip(placeholders, examples, strict=True)]
    meanings = [_meaning(value, example, set(symbols)) for value, example in zip(values, examples, strict=True)]
    ops, outputs = reader.read(meanings)
    graph = Graph(tuple(values[:primals]), tuple(ops), tuple(outputs))
    _mark_checkpoints(graph, reader.nodes)
    packed = mark_dequantising(graph, weights)
    reads = reads and replace(reads, indirect=reads.indirect | packed)
    graph = with_collectives_whole(graph, reader.nodes)
    graph = with_sharing(graph, sharing)
    if returns:
        graph = _with_cut(graph, returns.count, values[primals:], reader.nodes, reads)
    graph = simplified(_with_snapshots(with_plain_launches(graph)))
    return Joint(with_explicit_checks(graph, generates=generates), symbols)


def _mark_checkpoints(graph: Graph, nodes: dict[Op, fx.Node]) -> None:
    """What one checkpoint hands to the next is saved. Otherwise the last would repeat them all at once."""
    forward = (op for op in graph.ops if not op.origin.backward)
    number = {op: found for op in forward if (found := checkpoint_of(nodes[op])) is not None}
    for op in number:
        op.checkpointed = True
        for maker in (graph.producer.get(graph.base(value)) for value in op.operands):
            if maker in number and number[maker] != number[op]:
                maker.checkpointed = False


def _meaning(value: Value, example: Any, known: set[sympy.Symbol]) -> Any:
    if isinstance(example, torch.SymInt) and symbols_in([expression_of(example)]) <= known:
        return expression_of(example)
    return value


def _symbols(examples: Sequence[Any]) -> dict[sympy.Symbol, Source]:
    sources: dict[Any, Source] = {}
    for index, example in enumerate(examples):
        if isinstance(example, torch.SymInt) and example.node.has_hint():
            sources[expression_of(example)] = Source(index)
        elif isinstance(example, Tensor) and example.layout is torch.strided:
            for dim, (size, stride) in enumerate(zip(example.shape, example.stride(), strict=True)):
                sources.setdefault(expression_of(size), Source(index, "size", dim))
                sources.setdefault(expression_of(stride), Source(index, "stride", dim))
    return {symbol: source for symbol, source in sources.items() if isinstance(symbol, sympy.Symbol)}


def _with_cut(
    graph: Graph, count: int, tangents: list[Value], nodes: dict[Op, fx.Node], reads: EagerReads | None
) -> Graph:
    returned, gradients = graph.outputs[:count], graph.outputs[count:]
    late, backward_began, early_effects = set(tangents), False, []
    for op in graph.ops:
        tag = nodes[op].meta.get("partitioner_tag", "") if op in nodes else ""
        if any(operand in late for operand in op.operands):
            late.update(op.values)
            backward_began = True
        elif op.writes or op.is_ordered:
            if tag.endswith("backward") or (backward_began and not tag and not op.writes):
                late.update(op.values)
            else:
                early_effects.append(op)
    wanted = [*leaves(returned), *(value for op in early_effects for value in op.operands)]
    forward = graph.ancestors(value for value in wanted if isinstance(value, Value)) | set(early_effects)
    forward |= {op for op in graph.ops if isinstance(op.target, Constant)}
    if any(operand in tangents for op in forward for operand in op.operands):
        raise UnsupportedGraphError("a forward result depends on a gradient")
    cut = Op(CUT, tuple(returned), {"eager_reads": reads}, tuple(tangents), unpacks=True)
    ops = [*(op for op in graph.ops if op in forward), cut, *(op for op in graph.ops if op not in forward)]
    return graph.but(ops=ops, outputs=gradients)


def _with_snapshots(graph: Graph) -> Graph:
    """Copy each input that is read after it is overwritten. In AOTAutograd's graph such a read means the old value."""
    overwritten: dict[Value, Op] = {}
    snapshots: dict[Value, Value] = {}
    replacements: dict[Op, list[Op]] = {}
    inputs = set(graph.inputs)
    for op in graph.ops if graph.written & inputs else ():
        if op.is_view or op.target is CUT:
            continue
        renamed = {}
        for value in op.operands:
            if value not in op.writes and (write := overwritten.get(graph.base(value))):
                if value not in snapshots:
                    stride = value.stride if 0 not in value.stride else dense_strides(value.shape)
                    snapshots[value] = value.like(name=f"old_{value}", stride=stride)
                    replacements.setdefault(write, [write]).insert(
                        0, call(aten.clone.default, value, result=snapshots[value])
                    )
                renamed[value] = snapshots[value]
        if renamed:
            replacements.setdefault(op, [op])[-1] = op.reading(renamed)
        for root in map(graph.root, op.writes):
            overwritten.setdefault(root, op)
    return ordered(graph.replacing(replacements)) if replacements else graph
