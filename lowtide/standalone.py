"""`lowtide.run_passes` and `lowtide.to_fx`: the passes by themselves, from FX to FX."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from lowtide.capture.fx_graphs import Imported, imported
from lowtide.compat.dispatch import tree_unflatten
from lowtide.compat.fx_graphs import take_signature
from lowtide.compat.symbolic import undisturbed
from lowtide.errors import BudgetError, LowtideError
from lowtide.execute.to_fx import PlanModule, Writer
from lowtide.graph.from_fx import UnsupportedGraphError
from lowtide.graph.intrinsics import cut_of
from lowtide.graph.ir import Graph, Value
from lowtide.graph.unify import unified
from lowtide.options import RULES, Options
from lowtide.policy import changed_policy
from lowtide.search.planner import Plan, plan
from lowtide.units import size_text

_FOR_THE_DRIVER = ("executor", "offload", "arena")


def run_passes(
    module: fx.GraphModule,
    passes: str | Iterable[str] | None = None,
    *,
    inputs: Sequence[Any] | None = None,
    **options: Any,
) -> fx.GraphModule:
    """Run the named `passes`, or all, on an FX graph. Returns a new module, which shares the parameters of `module`.

    The result is not differentiable, so `module` should hold its own backward. Its `meta` has the "rewrites", the
    "refusals", and the predicted "peak_before" and "peak" in bytes. `inputs` are examples, for a graph that records
    none. The options are those of `apply_passes`, but `strict` is the default, and so is `budget="min"` for named
    passes. docs/extending.md has examples.
    """
    if not isinstance(module, fx.GraphModule):
        raise TypeError(f"run_passes takes a torch.fx.GraphModule, as make_fx gives, not a {type(module).__name__}")
    if isinstance(module, PlanModule):
        raise ValueError("this graph has been rewritten already: name all the passes in one call on the original")
    parsed = _options(passes, options)
    with undisturbed():
        try:
            source = imported(module, inputs)
        except (UnsupportedGraphError, NotImplementedError) as error:
            raise LowtideError(f"the graph cannot be rewritten: {error}") from error
        graph, conditions = unified(source.graph)
        planned = plan(graph, parsed, frozenset(graph.returned))
        if passes is not None and "budget" not in options and not planned.rewrites:
            with changed_policy(min_slowdown=math.inf):  # in a toy graph, one more call is a large share of the time
                planned = plan(graph, parsed, frozenset(graph.returned))
        peak = planned.estimate.peak
        if isinstance(parsed.budget, int) and peak > parsed.budget:
            lowest = f"the lowest peak that these passes reach is {size_text(peak)}"
            raise BudgetError(f"the budget of {size_text(parsed.budget)} cannot be met: {lowest}", peak)
        result = _like(module, source, planned.graph, [*source.conditions, *conditions, *planned.conditions])
    remarks = {"rewrites": list(planned.rewrites), "refusals": list(planned.refusals)}
    result.meta.update(remarks, peak_before=planned.before.peak, peak=peak)
    return result


def to_fx(planned: Plan | Graph) -> fx.GraphModule:
    """One of a report's `plans`, or a graph that a pass is working on, as a module that runs it with ATen calls.

    If it has a backward, the module takes the inputs and then the tangents, and returns the outputs and then the
    inputs' gradients.
    """
    if not isinstance(planned, (Plan, Graph)):
        raise TypeError(f"to_fx takes a plan, such as explain(...).plans[0], not a {type(planned).__name__}")
    graph, conditions = (planned.graph, planned.conditions) if isinstance(planned, Plan) else (planned, ())
    with undisturbed():
        writer, cut = Writer(graph.sizes), cut_of(graph)
        for value in (*graph.inputs, *(cut.values if cut else ())):
            writer.argument(value.name, value)
        outputs = writer.write(graph.but(outputs=(*cut.args, *graph.outputs)) if cut else graph)
        writer.check_inputs(graph, conditions, {})
        return writer.finish(outputs)


def _options(passes: str | Iterable[str] | None, given: dict[str, Any]) -> Options:
    for name in (name for name in _FOR_THE_DRIVER if name in given):
        raise TypeError(f"run_passes does not take {name}: its result is a graph of plain ATen calls")
    options = Options.parse({"executor": "aten", "strict": True, "budget": None if passes is None else "min"} | given)
    if options.budget == "auto":
        raise ValueError('run_passes does not take budget="auto": its result is not tied to a device, so give a size')
    if passes is None:
        return options
    chosen = Options.parse({"disable": passes}).disable  # this checks the names
    return replace(options, disable=options.disable | (set(RULES) - chosen))


def _like(module: fx.GraphModule, source: Imported, graph: Graph, conditions: list[Any]) -> fx.GraphModule:
    """`graph` as a module that is called as `module` is."""
    writer = Writer(graph.sizes)
    renamed = dict(zip(source.graph.inputs, graph.inputs, strict=True))
    for node, meaning in zip(module.graph.find_nodes(op="placeholder"), source.arguments, strict=True):
        is_ignored = meaning is None and not node.users  # make_fx leaves such a placeholder for a constant
        writer.placeholder(
            str(node.target), Value(node.name) if is_ignored else renamed.get(meaning, meaning), node.args
        )
    for (name, tensor), value in zip(
        source.state.items(), graph.inputs[len(graph.inputs) - len(source.state) :], strict=True
    ):
        writer.attribute(name, tensor, value)
    outputs = tree_unflatten(list(writer.write(graph)), source.structure)
    writer.check_inputs(graph, conditions, {new: old for old, new in renamed.items()})
    take_signature(writer.graph, module.graph)
    return writer.finish(outputs)
