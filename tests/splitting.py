"""One op in a graph of its own, and every way to shard it."""

import math

import torch

from lowtide.compat.symbolic import Scope
from lowtide.cost.estimate import Model
from lowtide.graph.builder import Builder
from lowtide.graph.ir import Graph, Value, call, map_leaves
from lowtide.graph.kinds import RESHAPES
from lowtide.graph.ops import info_of
from lowtide.options import Options
from lowtide.passes.loops.emit import with_loops
from lowtide.passes.loops.opening import can_be_opened, opened
from lowtide.passes.loops.phases import phases_of
from lowtide.passes.loops.wide.attempt import tilings_of
from lowtide.passes.loops.wide.region import Wide
from lowtide.proposals import Context

aten = torch.ops.aten


def one_call(target, *args):
    """A graph of one op. Each operand passes through a clone, since a region grows from computed values."""
    args, kwargs = (args[:-1], args[-1]) if isinstance(args[-1], dict) else (args, {})
    inputs, tensors, builder = [], [], Builder(Scope({}))

    def computed(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors.append(leaf)
        inputs.append(Value(f"input{len(inputs)}", tuple(leaf.shape), leaf.stride(), leaf.dtype))
        builder.ops.append(call(aten.clone.default, inputs[-1], result=inputs[-1].like()))
        return builder.ops[-1].result

    results = builder.trace(lambda args: target(*args, **kwargs), map_leaves(args, computed))
    outputs = tuple(results) if isinstance(results, (list, tuple)) else (results,)
    return Graph(tuple(inputs), tuple(builder.ops), outputs), tensors


def sharded_versions(graph, rows):
    context = Context(Options(executor="aten", shard_size=rows), Model("aten", {}))
    op = graph.ops[-1]
    for seed in (*op.operands, *op.values):
        for tiling in tilings_of(seed.shape):
            region = Wide(graph, [seed], tiling, narrow=math.inf)
            if op in region.placements:
                yield tiling, with_loops(region, phases_of(region), context)
            elif (parts := opened(graph, [op], context)) is not graph and seed in parts.producer:
                region = Wide(parts, [seed], tiling, narrow=1)
                yield tiling, with_loops(region, phases_of(region), context)


def is_accounted_for(target):
    """Whether it has a rule or a reason. Tracing replaces an op that writes, and a draw is made apart."""
    record, name = info_of(target), target.overloadpacket.__name__
    is_reshape = target in RESHAPES or name in ("squeeze", "unsqueeze")
    is_exempt = target._schema.is_mutable or torch.Tag.nondeterministic_seeded in target.tags
    return bool(record.split or record.stays_whole) or is_reshape or is_exempt or can_be_opened(target)
