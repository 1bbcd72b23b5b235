"""Makes a plan: it runs one search for each way to fold or divide the graph, and finishes the best."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lowtide.cost.estimate import Estimate, Footprint, Model
from lowtide.errors import survive
from lowtide.graph.ir import Graph, Value
from lowtide.graph.layers.runs import EntangledError
from lowtide.graph.sizes import Sizes
from lowtide.options import Options
from lowtide.passes.recompute.baseline import partitioned
from lowtide.progress import Progress, progress
from lowtide.proposals import Context
from lowtide.remarks import Refusal, Rewrite
from lowtide.search.beam import Restructuring, Search
from lowtide.search.folding import Folder, foldings, unfolded_only
from lowtide.search.in_parts import search_in_parts
from lowtide.search.preflight import check_added_ops
from lowtide.search.restructuring import restructured
from lowtide.search.tuning import Setting

# An 80-layer Llama's whole step has about 40,000 ops.
MOST_OPS = 200_000
_YOUNG_OBJECTS = 100_000

Pools = dict[Search, list[Setting]]


@dataclass(frozen=True, eq=False)
class Plan:
    """`unrewritten` has forward and backward divided as `torch.compile` divides them; `before` is its estimate.

    `graph` has every layer written out, but `unrewritten` may be folded. Then `traced` is the graph that was given.

    A plan that is `as_written` never runs, because its code needs less in eager. It only gives the figures.
    """

    graph: Graph
    estimate: Estimate
    unrewritten: Graph
    before: Estimate
    executor: str
    sizes: Sizes
    rewrites: Sequence[Rewrite] = ()
    refusals: Sequence[Refusal] = ()
    # What must hold of the sizes for the rewrites to be right.
    conditions: Sequence[Any] = field(default_factory=list)
    traced: Graph | None = None
    as_written: bool = False

    @cached_property
    def written_out(self) -> Plan:
        """The same plan, compared with a graph that was never folded. Only a report is worth the time that it takes."""
        if self.traced is None:
            return self
        context = Context(Options(executor=self.executor), Model(self.executor, self.sizes))
        flat = partitioned(self.traced, context)
        return replace(self, unrewritten=flat, before=context.model.estimate(flat), traced=None)


def plan(
    graph: Graph, options: Options, spare_outputs: frozenset[Value] = frozenset(), footprint: Footprint | None = None
) -> Plan:
    """With `footprint`, the chosen plan is compiled, and its rows and its peak go by the compiled code."""
    context = Context(options, Model(options.executor, graph.sizes, bounded=options.has_byte_budget), spare_outputs)
    if all(op.is_view for op in graph.ops):
        return _unrewritten(graph, context)
    if len(graph.ops) > MOST_OPS:
        context.refuse("passes", f"the graph has {len(graph.ops):,} ops, and the passes take at most {MOST_OPS:,}")
        return _unrewritten(graph, context)
    try:
        with progress("lowtide: planning") as bar, _collecting_seldom():
            planned = _searched(graph, context, footprint, bar)
        if footprint:  # without one, the tensors have no data and their device may not exist
            check_added_ops(planned.graph, graph)
        return planned
    except Exception as error:
        context.refusals.clear()
        context.refuse("passes", survive(error, "planning", "The graph runs unrewritten", strict=options.strict))
        return _unrewritten(graph, context)


def _searched(graph: Graph, context: Context, footprint: Footprint | None, bar: Progress) -> Plan:
    try:
        return _best_of(graph, foldings, context, footprint, bar)
    except EntangledError as error:
        context.refusals.clear()
        context.refuse("layers", f"equal layers are planned one by one, which takes longer: {error}")
        return _best_of(graph, unfolded_only, context, footprint, bar)


def _best_of(graph: Graph, fold: Folder, context: Context, footprint: Footprint | None, bar: Progress) -> Plan:
    """Only the search with the best candidate is finished, because that compiles."""
    changed = restructured(graph, context)
    searches = [Search(folding, context, footprint, bar) for folding in fold(graph, context.options)]
    pools: Pools = {}
    if changed:
        foldings_of_it = fold(changed.graph, context.options)
        pools = _explored([Restructuring(each, searches[0], changed.rewrites) for each in foldings_of_it], fold)
    found = [setting for pool in pools.values() for setting in pool]
    has_halved = (
        bool(found) and 2 * searches[0].objective.best(found).working <= searches[0].unrewritten.estimate.working
    )
    if changed is None or (changed.may_lose and not has_halved):
        pools |= _explored(searches, fold)
    else:
        pools[searches[0]] = searches[0].as_traced()
    chosen = searches[0].objective.best([setting for pool in pools.values() for setting in pool])
    search = next(search for search, pool in pools.items() if chosen in pool)
    best, sizes = search.finish(pools[search]), context.model.sizes
    unrewritten = search.unrewritten if best.rewrites else best
    conditions = [*context.scope.conditions(), *search.conditions()] if sizes else []
    estimates = best.estimate, unrewritten.graph, unrewritten.estimate
    traced = graph if unrewritten.graph.stacks else None
    executor = context.options.executor
    return Plan(best.graph, *estimates, executor, sizes, best.rewrites, context.refusals, conditions, traced)


def _explored(searches: Sequence[Search], fold: Folder) -> Pools:
    pools = {search: search.explore() for search in searches}
    if in_parts := search_in_parts(searches[0], [setting for pool in pools.values() for setting in pool], fold):
        pools[in_parts] = in_parts.explore()
    return pools


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Candidates hold no cycles, and the collector's walks over them would double the time. Other threads' may."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _YOUNG_OBJECTS))
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _unrewritten(graph: Graph, context: Context) -> Plan:
    estimate = context.model.estimate(graph)
    return Plan(graph, estimate, graph, estimate, context.options.executor, graph.sizes, (), context.refusals)
