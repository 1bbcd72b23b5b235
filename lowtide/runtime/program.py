"""One captured graph at run time: it is planned when it first runs, and again when the plan no longer suits."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.aot import Returns
from lowtide.compat.autograd import has_hooks_on_grad, has_saved_tensor_hooks, is_in_backward
from lowtide.compat.dataless import has_data
from lowtide.compat.symbolic import undisturbed
from lowtide.compat.unwrapping import is_wrapper
from lowtide.cost.estimate import Estimate, Footprint, Model
from lowtide.errors import BudgetError, survive, warn_once
from lowtide.execute.generated import footprint_of
from lowtide.graph.intrinsics import cut_of, surroundings_of
from lowtide.graph.sizes import Sizes
from lowtide.graph.validate import InvalidGraphError
from lowtide.hosting.choices import keeps_gradient
from lowtide.options import Options
from lowtide.passes.backward.surroundings import surrounded
from lowtide.passes.backward.tangents import likely_tangents, specialised
from lowtide.patching import Need, install_patches
from lowtide.policy import policy
from lowtide.remarks import Refusal, note_refusal
from lowtide.runtime.as_written import LeanerAsWritten, at_eagers_peak, or_as_written
from lowtide.runtime.eager import InEager
from lowtide.runtime.fitting import Fitting
from lowtide.runtime.full_masks import are_all_ones, padding_masks
from lowtide.runtime.held import free_bytes, usable_bytes
from lowtide.runtime.job import Job, trained_among
from lowtide.runtime.joint import Callers, Joint
from lowtide.runtime.loans import can_be_lent
from lowtide.runtime.outgrown import has_outgrown, is_right_for, remembered
from lowtide.runtime.placement import OutOfRoom, Placed, can_make_room
from lowtide.runtime.planning import Around, Assumed, Planning
from lowtide.runtime.recording import current_recording
from lowtide.runtime.runner import Runner
from lowtide.runtime.savings import Savings
from lowtide.runtime.steps import Run, Step, current_step
from lowtide.runtime.storages import inputs_in
from lowtide.search.pick import Goal
from lowtide.search.placing import PlacedPlan
from lowtide.search.planner import Plan
from lowtide.search.tuning import Setting
from lowtide.target.devices import target_of
from lowtide.units import size_text

# The step that is running, and enough before it for one of them to be whole.
_KEPT_STEPS = 3
_KINDS_OF_LAYER = 3
_LAYERS_DIFFER = Refusal(
    "layers",
    "each layer is compiled by itself, since its code reads something of its own, such as its place in a cache",
    hint="give a transformers model use_cache=False",
)


class Program:
    """`site` is shared with the other compilations of its function. `has_break` says that another graph follows."""

    def __init__(
        self,
        joint: Joint,
        returns: Returns | None,
        options: Options,
        refusals: Sequence[Refusal],
        in_eager: InEager,
        callers: Callers,
        *,
        has_break: bool,
    ) -> None:
        self.joint, self.returns, self.options, self.refusals = joint, returns, options, refusals
        self.in_eager, self.site = in_eager, Savings.of_next_graph(options, has_backward=returns is not None)
        self.callers, self.has_break, self._around = callers, has_break, Around()
        self._planning: Planning | None = None
        self._has_added, self._placed, self.may_ask_for_room = False, Placed(), True
        self._expected = likely_tangents(joint.graph, returns.with_tangent) if returns else frozenset()
        self._seen: frozenset[int] = frozenset()
        self._ones = padding_masks(joint.graph) if options.allows("causal") and callers.calls == 1 else frozenset()
        self._latest: Sizes = {}
        self._footprint: Footprint | None = None
        self._runners: list[Runner] = []
        self._chosen: dict[Any, Runner] = {}
        self._steps: deque[Step] = deque(maxlen=_KEPT_STEPS)
        self._differentiates = returns is None and any(op.origin.backward for op in joint.graph.ops)
        self.may_be_last = not has_break and self.gives_a_loss
        self._fitting = Fitting(self) if options.has_limit else None

    @property
    def calls(self) -> int:
        """How many runs of it wait for backward together. Under a checkpoint, what they save is not kept."""
        return self.callers.calls if self.returns and not has_saved_tensor_hooks() else 1

    def without_backward(self) -> Program:
        """The same graph, planned for no tangent, so that it saves nothing."""
        twin = Program(
            self.joint, self.returns, self.options, self.refusals, self.in_eager, self.callers, has_break=True
        )
        twin._expected = frozenset()
        return twin

    def prepare(self, args: Sequence[Any], inputs: Sequence[Any]) -> tuple[Step, Run]:
        """`args` are the caller's, and `inputs` the graph's, which have no subclasses.

        It raises `LeanerAsWritten` if the call is to run without a plan.
        """
        install_patches()
        # Plan again for the tangents that were seen, but not during a backward. There a checkpoint may be repeating
        # this forward, and it must get the tensors that the first run saved.
        if self._seen and self._seen != self._expected and not is_in_backward():
            self._expected = self._seen
            self._forget()
        # The job's peak is that of a padded batch, so from the first on, all are planned for one. A checkpoint could
        # repeat a call after that.
        if self._ones and (has_saved_tensor_hooks() or not are_all_ones(inputs, self._ones)):
            self._ones = frozenset()
            self._forget()
        if (placed := Placed.of(inputs, has_backward=self.returns is not None)) != self._placed:
            self._placed = placed
            self._forget()
        step, sizes = current_step(), self.joint.sizes(inputs)
        self._latest = sizes
        if step not in self._steps:
            self._steps.append(step)
            self._check_shared_by_layers(step)
        run = step.add(self, self._runner_for(step, sizes, args), sizes, args)
        step.has_backward |= self._differentiates
        if recording := current_recording():
            recording.add(step, run)
        if run.runner.plan.as_written:
            raise LeanerAsWritten(step, run)
        return step, run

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

    def new_runner(
        self,
        sizes: Sizes,
        args: Sequence[Any],
        around: Around,
        search: Callable[[Callable[[Goal], Plan]], Plan],
        check: Callable[[Plan], None] = lambda _: None,
        limit: int | None = None,
    ) -> Runner:
        """`search` is given a function from a goal to its plan. `check` raises if a plan must not run."""
        is_real = all(has_data(arg) for arg in args if isinstance(arg, Tensor))
        self._footprint = partial(footprint_of, strict=self.options.strict) if is_real else None
        with undisturbed():
            planning = self._planning_at(sizes)
            self._around = around = around._replace(lent=self._lendable(planning, args))
            graph, conditions = planning.original, planning.conditions
            planned = search(lambda goal: planning.plan(goal, around, self._footprint))
            if is_real and not (graph.hosting or any(map(is_wrapper, args))):
                planned = or_as_written(planned, self.options, self.in_eager, self.calls, is_last=self.gives_a_loss)
            planned = replace(planned, conditions=[*conditions, *planned.conditions])

            def runner(planned: Plan) -> Runner:
                if is_real:
                    check(planned)
                options = self.options if limit is None else self.options.within(max(limit, planned.estimate.peak))
                return Runner(planned, graph, self._expected, options, has_data=is_real, is_guess=not self._seen)

            try:
                return runner(planned)
            except InvalidGraphError as error:
                reason = survive(error, "dividing the plan", "The graph runs unrewritten", strict=self.options.strict)
            unrewritten, refusals = (planned.unrewritten, planned.before), [Refusal("passes", reason)]
            return runner(Plan(*unrewritten, *unrewritten, planned.executor, sizes, (), refusals, planned.conditions))

    @property
    def trains(self) -> bool:
        return self.returns is not None or self._differentiates

    @property
    def fragments(self) -> bool:
        return self.device.type != "cpu" and bool(self._placed.inputs or self._placed.gradients)

    def ask_for_room(self, args: Sequence[Any]) -> None:
        """No plan fits. It raises `OutOfRoom` if more could go to the host, unless a checkpoint may repeat the call."""
        may_ask = self.may_ask_for_room and not (is_in_backward() or has_saved_tensor_hooks())
        if may_ask and can_make_room(args, self.device, trains=self.trains):
            raise OutOfRoom(self)

    def estimate(self, planned: Plan, sizes: Sizes) -> Estimate:
        if sizes == planned.sizes:
            return planned.estimate
        if isinstance(planned, PlacedPlan):
            return planned.at(sizes).estimate
        return Model(planned.executor, sizes, self._footprint, bounded=self.options.has_limit).estimate(planned.graph)

    def resized(self, planned: Plan, sizes: Sizes) -> Plan:
        if sizes == planned.sizes:
            return planned
        before = Model(planned.executor, sizes).estimate(planned.unrewritten)
        if planned.as_written:
            return at_eagers_peak(replace(planned, before=before, sizes=sizes), self.in_eager)
        return replace(planned, estimate=self.estimate(planned, sizes), before=before, sizes=sizes)

    def in_training(self, planned: Plan, *, adds: bool) -> Plan:
        """With the figures that the search judges by. `adds` says that the gradients go into existing ones."""
        if planned.as_written or isinstance(planned, PlacedPlan) or not self._planning:
            return planned
        around, dropped = surroundings_of(planned.graph), self._planning.dropped(self._around)
        around = replace(around, drops_gradients=adds or around.drops_gradients, dropped=dropped)
        model = Model(planned.executor, planned.sizes, self._footprint, bounded=self.options.has_limit)
        graph = surrounded(planned.graph, around)
        return planned if graph is planned.graph else replace(planned, graph=graph, estimate=model.estimate(graph))

    def forecast(self, goal: Goal, sizes: Sizes) -> Plan:
        """The plan under another budget, for which nothing is compiled."""
        return self._planning_at(sizes).plan(goal, self._around._replace(free=None), None)

    def frontier(self, sizes: Sizes) -> list[Setting]:
        return self._planning_at(sizes).frontier(self._around)

    @cached_property
    def device(self) -> torch.device:
        """The one that a budget is for: the accelerator that makes the most tensors, wherever the inputs are."""
        made = Counter(value.device for op in self.joint.graph.ops for value in op.values if value.dtype)
        return max(made, key=lambda x: (x.type not in ("cpu", "meta"), made[x]), default=torch.device("cpu"))

    def is_worth_planning_to_add(self, args: Sequence[Any]) -> bool:
        """Whether its weights have gradients from an earlier batch, and those are large enough to change the plan."""
        if not self.returns or not all(weight.grad is not None for weight in trained_among(args)):
            return False
        return sum(x.nbytes for x in trained_among(args) if keeps_gradient(x)) >= policy().added_gradient_bytes

    def _forget(self) -> None:
        self._runners, self._chosen = [], {}
        if self._fitting:
            self._fitting.forget()

    def _lendable(self, planning: Planning, args: Sequence[Any]) -> frozenset[int]:
        """FSDP, or a hook between layers, may free a weight after forward. A subclass's parts shift the positions."""
        is_allowed = self.returns and self.options.allows("lend_weights") and not has_saved_tensor_hooks()
        if not is_allowed or self.callers.sharded or self.callers.calls > 1 or any(map(is_wrapper, args)):
            return frozenset()
        return frozenset(position for position in planning.worth_lending if can_be_lent(args[position]))

    def _check_shared_by_layers(self, step: Step) -> None:
        """The first layer may differ from the rest, and two kinds may alternate."""
        others = {run.program for run in step.runs if run.program.site is self.site} if self.callers.calls > 1 else ()
        if len(others) == _KINDS_OF_LAYER:
            warn_once("layers differ", f"{_LAYERS_DIFFER.reason}; {_LAYERS_DIFFER.hint}.")
            note_refusal(_LAYERS_DIFFER)

    @cached_property
    def gives_a_loss(self) -> bool:
        cut = cut_of(self.joint.graph)
        return not (cut and self.returns) or any(cut.args[index].numel == 1 for index in self.returns.with_tangent)

    def _runner_for(self, step: Step, sizes: Sizes, args: Sequence[Any]) -> Runner:
        if self._fitting is None:
            # The job's peak is that of a call which adds, so from the first such call on, all are planned for it.
            may_change = not (self._has_added or is_in_backward() or has_saved_tensor_hooks())
            if may_change and self.is_worth_planning_to_add(args):
                self._has_added = True
                self._forget()
            return remembered(self._chosen, sizes, partial(self._suitable, sizes, args))
        install_patches(Need.OPTIMIZERS)

        def fitted() -> Runner:
            assert self._fitting
            return _placed(step.ledger_for(self).runner_for(self._fitting, sizes, args), sizes)

        if has_saved_tensor_hooks():  # a checkpoint repeats the call with other room, and must get the same plan
            return remembered(self._chosen, sizes, fitted)
        return fitted()

    def _suitable(self, sizes: Sizes, args: Sequence[Any]) -> Runner:
        for runner in reversed(self._runners):
            if is_right_for(runner.plan, sizes) and not has_outgrown(runner.plan, sizes):
                return _placed(runner, sizes)

        weights = list(trained_among(args)) if self.returns else []
        if weights:
            install_patches(Need.OPTIMIZERS)
        job = Job.of(weights)
        goal = Goal(self.options.budget)
        around = Around(self.calls, self._has_added, _are_updated_in_backward(weights), self.may_be_last)
        if self.options.budget is None:
            inputs = sum(value.nbytes(sizes) for value in self.joint.graph.inputs)
            beside = job.beside_the_graph(adds=self._has_added) + (self.callers.held if self.calls > 1 else 0)
            goal = Goal(None, beside, inputs + job.during_the_update if job.has_update else 0)
            is_real = all(has_data(arg) for arg in args if isinstance(arg, Tensor))
            if is_real and (free := free_bytes(self.device)):
                around = around._replace(free=free - job.to_come)
            elif not is_real and not target_of(self.device).is_cpu:  # a forecast, for a card that holds nothing else
                held = sum(each.nbytes for each in inputs_in(args, is_first=True))
                around = around._replace(free=usable_bytes(self.device, 0, has_data=False) - held - beside)

        def search(plan_for: Callable[[Goal], Plan]) -> Plan:
            planned = self.site.kept(plan_for(goal), lambda budget: plan_for(Goal(budget)))
            if around.free is not None and planned.estimate.working > around.free:
                self.ask_for_room(args)
            self.site.note(planned, self.refusals)
            return planned

        self._runners.append(self.new_runner(sizes, args, around, search))
        return _placed(self._runners[-1], sizes)

    def _planning_at(self, sizes: Sizes) -> Planning:
        """Only the latest is kept, since a frontier holds every candidate's graph."""
        kept, assumed = self._planning, Assumed(sizes, self._expected, self._ones, self._placed)
        if kept is None or kept.assumed != assumed:
            kept = self._planning = Planning(self.joint.graph, self.returns, assumed, self.options)
        return kept


def _are_updated_in_backward(weights: Sequence[Tensor]) -> bool:
    return 2 * sum(each.numel() for each in weights if has_hooks_on_grad(each)) > sum(map(Tensor.numel, weights))


def _placed(runner: Runner, sizes: Sizes) -> Runner:
    if isinstance(runner.plan, PlacedPlan):
        with undisturbed():
            runner.plan.at(sizes)  # now, while the caller's modes are off
    return runner
