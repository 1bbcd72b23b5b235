"""One captured graph at run time: it is planned when it first runs, and again when the plan no longer suits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lowtide.compat.aot import Returns
from lowtide.compat.autograd import is_in_backward
from lowtide.compat.dataless import has_data
from lowtide.compat.symbolic import undisturbed
from lowtide.cost.estimate import Estimate, Footprint, Model
from lowtide.errors import BudgetError, survive
from lowtide.execute.generated import footprint_of
from lowtide.graph.intrinsics import cut_of
from lowtide.graph.ir import Graph, Value
from lowtide.graph.sizes import Sizes, evaluate
from lowtide.graph.unify import unified
from lowtide.graph.validate import InvalidGraphError
from lowtide.options import Options
from lowtide.passes.backward.tangents import likely_tangents, specialised
from lowtide.patching import install_patches
from lowtide.remarks import Refusal
from lowtide.runtime.joint import Joint
from lowtide.runtime.plans import cached_plan
from lowtide.runtime.recording import Input, Recording, current_recording
from lowtide.runtime.runner import Runner
from lowtide.runtime.savings import Savings
from lowtide.runtime.tensors import tensors_at_peak
from lowtide.search.placing import PlacedPlan, with_arena
from lowtide.search.planner import Plan, plan
from lowtide.units import size_text

# A plan also serves smaller shapes. A larger shape gets a new plan once its working memory has grown by more than all
# three of: a share of itself, a share of the total peak, and a number of bytes.
_OUTGROWN, _NEGLIGIBLE, _NEGLIGIBLE_BYTES = 0.15, 0.02, 256 << 10
_REMEMBERED_SHAPES = 1024


class Program:
    def __init__(self, joint: Joint, returns: Returns | None, options: Options, refusals: Sequence[Refusal]) -> None:
        self.joint, self.returns, self.options, self.refusals = joint, returns, options, refusals
        self._expected = likely_tangents(joint.graph, returns.with_tangent) if returns else frozenset()
        self._seen: frozenset[int] = frozenset()
        self._latest: Sizes = {}
        self._footprint: Footprint | None = None
        self._runners: list[Runner] = []
        self._chosen: dict[tuple[int, ...], Runner] = {}
        self._savings = Savings.of_next_graph(options, has_backward=returns is not None)

    def prepare(self, args: Sequence[Any]) -> tuple[Runner, Sizes]:
        install_patches()
        # Plan again for the tangents that were seen, but not during a backward. There a checkpoint may be repeating
        # this forward, and it must get the tensors that the first run saved.
        if self._seen and self._seen != self._expected and not is_in_backward():
            self._expected, self._runners, self._chosen = self._seen, [], {}
        sizes = self._latest = self.joint.sizes(args)
        runner = self._chosen.get(key := tuple(sizes.values()))
        if runner is None:
            if len(self._chosen) >= _REMEMBERED_SHAPES:
                self._chosen.clear()
            with undisturbed():
                runner = self._chosen[key] = self._choose(sizes, args)
                if isinstance(runner.plan, PlacedPlan):
                    runner.plan.at(sizes)  # now, while the caller's modes are off
        if recording := current_recording():
            self._record(recording, self._resized(runner.plan.written_out, sizes), args)
        return runner, sizes

    def saw_tangents(self, present: frozenset[int]) -> None:
        """Later forwards are planned for every tangent that any backward has had."""
        self._seen |= present
        if isinstance(budget := self.options.budget, int) and self._footprint and not present <= self._expected:
            # The reserve will run this backward, unrewritten, so check that it fits.
            graph = specialised(self.joint.graph.but(sizes=self._latest), present)
            if (peak := Model(self.options.executor, self._latest).estimate(graph).peak) > budget:
                raise BudgetError(
                    f"the budget of {size_text(budget)} cannot be met: an output beside the loss got a gradient, which "
                    f"this forward was not planned for, and its backward would need {size_text(peak)}. The next "
                    "forward will be planned for it; or compute the whole loss inside the compiled code.",
                    peak,
                )

    def _choose(self, sizes: Sizes, args: Sequence[Any]) -> Runner:
        for runner in reversed(self._runners):
            if self._suits(runner.plan, sizes):
                return runner
        has_data = _has_data(args)
        self._footprint = partial(footprint_of, strict=self.options.strict) if has_data else None
        graph, conditions = unified(self.joint.graph.but(sizes=sizes))
        planned = self._plan(graph, self.options)
        if not isinstance(self.options.budget, int):  # under a byte budget, a plan saves no more than it must
            planned = self._savings.kept(planned, lambda peak: self._plan(graph, replace(self.options, budget=peak)))
            self._savings.note(planned, self.refusals)
        elif has_data:
            self._check_budget(planned)
        planned = replace(planned, conditions=[*conditions, *planned.conditions])
        self._runners.append(self._runner(planned, graph, has_data))
        return self._runners[-1]

    def _runner(self, planned: Plan, graph: Graph, has_data: bool) -> Runner:
        try:
            return Runner(planned, graph, self._expected, self.options, has_data=has_data)
        except InvalidGraphError as error:
            reason = survive(error, "dividing the plan", "The graph runs unrewritten", strict=self.options.strict)
        unrewritten = planned.unrewritten, planned.before
        refusals = [Refusal("passes", reason)]
        planned = Plan(*unrewritten, *unrewritten, planned.executor, planned.sizes, (), refusals, planned.conditions)
        if has_data:
            self._check_budget(planned)
        return Runner(planned, graph, self._expected, self.options, has_data=has_data)

    def _plan(self, graph: Graph, options: Options) -> Plan:
        spare = frozenset(graph.returned)
        if self.returns and (cut := cut_of(graph)):
            expected = {self.returns.with_tangent[position] for position in self._expected}
            spare = frozenset(
                cut.args[index]
                for index in range(self.returns.users.start, self.returns.count)
                if index not in expected
            )
            graph = specialised(graph, self._expected)
        planned = self._search(graph, options, spare)
        if not options.arena:
            return planned

        def replan(budget: int) -> Plan:
            return self._search(graph, replace(options, budget=budget), spare)

        return with_arena(planned, options.budget, replan, self._footprint)

    def _search(self, graph: Graph, options: Options, spare: frozenset[Value]) -> Plan:
        search = partial(plan, graph, options, spare, self._footprint)
        # Without data there is no footprint, so the plan is only a forecast.
        return cached_plan(graph, options, spare, search) if self._footprint else search()

    def _suits(self, planned: Plan, sizes: Sizes) -> bool:
        if not all(evaluate(condition, sizes) for condition in planned.conditions):
            return False
        if isinstance(budget := self.options.budget, int):
            return self._estimate(planned, sizes).peak <= budget
        # Check the unrewritten graph too. The plan's memory may stay level while a larger step makes smaller shards
        # pay.
        return not any(_has_outgrown(graph, planned, sizes) for graph in (planned.graph, planned.unrewritten))

    def _estimate(self, planned: Plan, sizes: Sizes) -> Estimate:
        if isinstance(planned, PlacedPlan):
            return planned.at(sizes).estimate
        return Model(planned.executor, sizes, self._footprint, bounded=self.options.has_byte_budget).estimate(
            planned.graph
        )

    def _check_budget(self, planned: Plan) -> None:
        budget, estimate = self.options.budget, planned.estimate
        if isinstance(budget, int) and estimate.peak > budget:
            lines = [
                f"the budget of {size_text(budget)} cannot be met: the lowest peak that lowtide can reach is "
                f"{size_text(estimate.peak)} ({estimate.peak} bytes). It holds",
                f"{size_text(estimate.held)} of weights, state and inputs",
                *(f"{size_text(x.nbytes)} {x.type} from {x.op} at {x.source}" for x in tensors_at_peak(planned)[:5]),
            ]
            raise BudgetError("\n  ".join(lines), estimate.peak)

    def _resized(self, planned: Plan, sizes: Sizes) -> Plan:
        if sizes == planned.sizes:
            return planned
        estimate = self._estimate(planned, sizes)
        before = Model(planned.executor, sizes).estimate(planned.unrewritten)
        return replace(planned, estimate=estimate, before=before, sizes=sizes)

    def _record(self, recording: Recording, planned: Plan, args: Sequence[Any]) -> None:
        inputs = []
        for tensor in (arg for arg in args if isinstance(arg, Tensor)):
            recording.storages.append(storage := tensor.untyped_storage())
            is_computed = tensor.grad_fn is not None and bool(recording.runs)
            is_weight = isinstance(tensor, nn.Parameter)
            inputs.append(Input(id(storage), storage.nbytes(), is_weight, is_computed, tensor.requires_grad))
        recording.runs.append((planned, inputs))
        recording.refusals += self.refusals
        recording.has_data &= _has_data(args)
        if isinstance(budget := self.options.budget, int):
            recording.budget = min(budget, recording.budget or budget)


def _has_outgrown(graph: Graph, planned: Plan, sizes: Sizes) -> bool:
    now, then = (Model(planned.executor, each).estimate(graph) for each in (sizes, planned.sizes))
    return now.working - then.working > max(_OUTGROWN * then.working, _NEGLIGIBLE * now.peak, _NEGLIGIBLE_BYTES)


def _has_data(args: Sequence[Any]) -> bool:
    return all(has_data(arg) for arg in args if isinstance(arg, Tensor))
