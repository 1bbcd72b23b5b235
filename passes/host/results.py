"""Sends results to the host as soon as they are finished: gradients, and the state that an optimizer has just made."""

from __future__ import annotations

from collections import defaultdict

import torch

from lowtide.graph.intrinsics import cut_of
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.kinds import is_eviction
from lowtide.graph.layers.ports import Collect
from lowtide.graph.order import ordered
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.sizes import dense_strides
from lowtide.graph.transfers import WAIT_OUT
from lowtide.passes.host.moves import at_edges, bytes_moved_together, move_out, new_home

aten = torch.ops.aten


def with_state_moved(graph: Graph) -> Graph:
    """Capture marks new state with the op `evict`. The graph's own ops go on reading it on the device."""
    evictions = [op for op in graph.ops if is_eviction(op)]
    if not evictions:
        return graph
    on_device = {op.result: op.args[0] for op in evictions}
    sent = {op: _sent(op.args[0], op.result) for op in evictions}
    sent |= {op: [op] for op in graph.ops if isinstance(op.target, Collect)}
    ops = [each for op in graph.ops for each in sent.get(op) or [op.reading(on_device)]]
    return without_dead_code(graph.but(ops=ops))


def with_gradients_moved(graph: Graph, executor: str) -> Graph:
    """Each takes its norm along, so that clipping need not fetch it."""
    if not (positions := _unmoved_gradients(graph)):
        return graph
    cut = cut_of(graph)
    start = graph.position[cut] if cut else 0
    last_use = {graph.root(x): op for op in graph.ops[start:] if not op.is_view for x in (*op.operands, *op.values)}
    after: dict[Op, list[Op]] = defaultdict(list)
    outputs = list(graph.outputs)
    backwards, end = graph.ops[::-1], len(graph.ops) - 1
    finished = {at: end - graph.position[last_use.get(graph.root(outputs[at]), graph.ops[start])] for at in positions}
    positions.sort(key=finished.__getitem__)
    most = bytes_moved_together(graph, {graph.inputs[at] for at in graph.hosting.gradients})
    edges = at_edges(backwards, [(finished[at], graph.nbytes(outputs[at])) for at in positions], most, executor)
    for position, edge in zip(positions, edges, strict=True):
        gradient, ops = outputs[position], after[backwards[edge]]
        if not gradient.is_dense(graph.sizes):
            dense = gradient.like(stride=dense_strides(gradient.shape))
            ops.append(call(aten.clone.default, gradient, memory_format=torch.contiguous_format, result=dense))
            gradient = dense
        norm = gradient.like(name=f"norm_{gradient}", shape=(), stride=())
        outputs[position] = gradient.like()
        ops.append(call(aten.linalg_vector_norm.default, gradient, result=norm).but(interpreted=True))
        ops += _sent(gradient, outputs[position], norm=norm)
    ops = [each for op in graph.ops for each in (op, *after.get(op, ()))]
    return ordered(graph.but(ops=ops, outputs=outputs))


def on_its_device(graph: Graph, result: Value) -> Value:
    """The tensor that `result` is, before it is sent to the host."""
    maker = graph.producer.get(result)
    return maker.args[1] if maker and maker.target is WAIT_OUT else result


def _unmoved_gradients(graph: Graph) -> list[int]:
    wanted = set(graph.hosting.gradients)
    wanted.update(each[0] for stack in graph.stacks for each in stack.outputs if wanted.intersection(each))
    gradients = {at: graph.outputs[at] for at in sorted(wanted) if isinstance(graph.outputs[at], Value)}
    return [at for at, gradient in gradients.items() if on_its_device(graph, gradient) is gradient]


def _sent(tensor: Value, hosted: Value, **extras: Value) -> list[Op]:
    home = new_home(tensor, tensor, lasts=True)
    start, wait = move_out(tensor, home.result, hosted)
    return [home, start, wait.but(kwargs={"hosted": True, **extras})]
