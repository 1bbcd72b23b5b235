"""Turns a graph into a driver function. The driver keeps the order, loops and frees; Inductor sees only segments."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

import torch

from lowtide.compat.collectives import waited_for
from lowtide.cost.blocks import site_of
from lowtide.execute import host
from lowtide.execute.arena import body_in_arena, call_in_arena, segment_in_arena
from lowtide.execute.codegen import Code, Runnable, Step
from lowtide.execute.draws import Draw
from lowtide.execute.failures import never_repeated, noting_partial_updates
from lowtide.execute.generated import kernels_for
from lowtide.execute.host_scalars import without_waiting
from lowtide.execute.intrinsics import add_product, deliver, loop_runner
from lowtide.graph.intrinsics import (
    ACCUMULATE,
    ADD_PRODUCT,
    DELIVER,
    SETTLE,
    Collective,
    Constant,
    Loop,
    OnDemand,
    RandomState,
    Replay,
    is_fence,
)
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.out_forms import out_form
from lowtide.graph.sizes import Sizes
from lowtide.graph.transfers import NEW_HOME, OnHost, Transfer, device_of, home_of, starts_in
from lowtide.graph.views import views_for
from lowtide.hosting.homes import Pool
from lowtide.lazy.programs import DEFERRED, Site
from lowtide.lazy.starts import deferred_output
from lowtide.options import Options
from lowtide.target.segments import Segment, donations, segmented


def runnable(graph: Graph, options: Options, owned: Collection[Value] = (), *, is_step: bool = False) -> Runnable:
    """Build the driver for `graph`. `owned` are the inputs that nobody else holds, which may be overwritten.

    With `is_step`, the inputs that the graph writes are the user's weights. An error then says if some were changed.
    """
    generates = options.executor == "inductor"
    parts: Sequence[Op | Segment] = segmented(graph) if generates else [op for op in graph.ops if not op.is_view]
    donated = donations(graph, parts, owned)
    defined = set(graph.inputs)
    steps: list[Op | Step] = []
    writes: list[int] = []
    state: Op | None = None
    for part in parts:
        if isinstance(part, Segment):
            steps += views_for(graph, part.inputs, defined)
            kernels = kernels_for(part, donated[part], options.strict)
            run = segment_in_arena(site_of(part), kernels.asking_the_arena()) if options.arena else kernels
            steps.append(Step(run, part.inputs, part.outputs))
        elif isinstance(part.target, RandomState):
            state = part
        elif state and part.is_ordered:
            steps += [*views_for(graph, part.operands, defined), _recorded(part, state)]
            state = None
        elif not is_fence(part):
            steps += [*views_for(graph, part.operands, defined), _step(part, options, graph.sizes)]
        ops = part.ops if isinstance(part, Segment) else (part,)
        if is_step and not writes and any(graph.root(value) not in graph.producer for op in ops for value in op.writes):
            writes.append(len(steps) - 1)
    steps += views_for(graph, graph.returned, defined)
    code = Code(graph.inputs, steps, graph.outputs)
    run, lines = code.compile(), [0, *code.last_lines]
    run = noting_partial_updates(run, lines[writes[0]]) if writes else run
    if devices := _devices_with_lasting_homes(graph):
        run = host.finishing_transfers(run, devices)
    return never_repeated(run) if is_step and any(isinstance(op.target, Collective) for op in graph.ops) else run


def _devices_with_lasting_homes(graph: Graph) -> set[torch.device]:
    """Those that transfer to or from a home which the caller holds, and may read or write as soon as the graph ends."""
    lasting = {op.result for op in graph.ops if op.target is NEW_HOME and op.kwargs["lasts"]}
    lasting.update(graph.hosting.inputs)
    return {device_of(start) for start in starts_in(graph) if graph.root(home_of(start)) in lasting}


def _recorded(draw: Op, state: Op) -> Op:
    """Merge a draw with the op that reads the state before it. Another thread could draw between two calls."""
    record = Draw(draw.target, draw.result.device).record
    return draw.but(target=record, results=(state.result, *draw.results), unpacks=True)


def _step(op: Op, options: Options, sizes: Sizes) -> Op | Step:
    target = op.target
    if isinstance(target, Loop):
        body = runnable(target.body, options)
        body = body_in_arena(op, body) if options.arena else body
        return Step(loop_runner(target, op.values, body), op.args, op.values)
    if isinstance(target, OnDemand):
        return Step(
            partial(deferred_output, Site(DEFERRED, options, op.origin.source), target.body), op.args, op.values
        )
    if isinstance(target, Constant):
        return op.but(target=lambda: target.tensor)
    if target is NEW_HOME:
        return op.but(target=Pool.shared().new_home)
    if isinstance(target, (Transfer, OnHost)):
        return op.but(target=getattr(host, str(target)))
    if target is ACCUMULATE:
        return op.but(target=lambda node, gradient: node(gradient))
    if target is DELIVER:
        return Step(partial(deliver, op.kwargs["positions"]), op.args, (), pauses=True)
    if target is SETTLE:
        return op.but(target=lambda tensor: tensor)
    if isinstance(target, Collective):
        return op.but(target=partial(waited_for, target.op))
    if isinstance(target, Replay):
        return op.but(target=Draw(target.draw, target.device).replay)
    if options.arena and (write := out_form(op, sizes)):
        return call_in_arena(op, write)
    return op.but(target=add_product) if target is ADD_PRODUCT else without_waiting(op)
