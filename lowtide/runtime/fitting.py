"""One graph's plans under a budget in bytes. Each call takes the fastest that fits the room that the step leaves it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from lowtide.cost.estimate import Estimate, Model
from lowtide.errors import BudgetError, warn_once
from lowtide.graph.intrinsics import cut_of
from lowtide.graph.ir import Graph
from lowtide.graph.sizes import Sizes
from lowtide.policy import policy
from lowtide.runtime.outgrown import has_outgrown, is_right_for, remembered
from lowtide.runtime.planning import Around
from lowtide.runtime.runner import Runner
from lowtide.runtime.shares import Need
from lowtide.runtime.tensors import tensors_at_peak
from lowtide.search.pick import Goal
from lowtide.search.planner import Plan
from lowtide.units import size_text

if TYPE_CHECKING:
    from lowtide.runtime.program import Program


class Room(NamedTuple):
    """Limits on a plan's peak: the `budget`, the `most` that is left of it, and an `aim` that spares later graphs.

    `adds` says that the weights have gradients already. `is_foreseen` says that the step goes as the last one did.
    The limits also cover what the graph's next `waiting` calls save, one for each later layer.
    """

    budget: int
    most: int
    aim: int
    adds: bool
    is_foreseen: bool
    waiting: int


class _Figures(NamedTuple):
    peak: int
    peak_if_adding: int
    seconds: float
    need: Need

    def peak_in(self, room: Room) -> int:
        return (self.peak_if_adding if room.adds else self.peak) + int(room.waiting * self.need.saved)


@dataclass(eq=False)
class _Choice:
    """`asked` are the working bytes that the plan was allowed, and `taken` those that it has, over all its calls."""

    runner: Runner
    asked: int
    taken: int
    figures: dict[Any, _Figures] = field(default_factory=dict)

    @property
    def is_leanest(self) -> bool:
        return self.taken > self.asked

    @property
    def is_fastest(self) -> bool:
        return self.runner.plan.estimate.seconds <= policy().free_slowdown * self.runner.plan.before.seconds


class Fitting:
    def __init__(self, program: Program) -> None:
        self._program, self.may_be_last, self.device = program, program.may_be_last, program.device
        self.site, self.budget, self.has_backward = program.site, program.options.budget, program.returns is not None
        self.sharded = program.callers.sharded
        self._choices: dict[Runner, _Choice] = {}
        self._stale: dict[Runner, _Choice] = {}
        self._unrewritten: dict[Any, Need] = {}
        self._extents: dict[Any, int] = {}

    @property
    def calls(self) -> int:
        return self._program.calls

    def runner(self, sizes: Sizes, args: Sequence[Any], room: Room) -> Runner:
        choice = self._known(sizes, room) or self._planned(sizes, args, room)
        if (over := self._figures(choice, sizes).peak_in(room) - room.most) > 0 and choice.runner.has_data:
            self._program.ask_for_room(args)
            _warn_of_excess(over, room)
        return choice.runner

    def forget(self) -> None:
        """Plan anew from now on. Until then, the old plans say what the graph needs."""
        self._stale, self._choices = self._choices or self._stale, {}

    def need(self, runner: Runner, sizes: Sizes) -> Need:
        return self._figures(self._choices[runner], sizes).need

    def extremes(self, sizes: Sizes) -> tuple[Need, Need | None]:
        """The need unrewritten, and the least if it is known. The graph has run at these sizes."""
        choices = list((self._choices or self._stale).values())
        model, graph = Model(self._program.options.executor, sizes, bounded=True), choices[0].runner.plan.unrewritten
        most = remembered(self._unrewritten, sizes, lambda: _need(graph, model.estimate(graph)))
        return most, min((self._figures(each, sizes).need for each in choices if each.is_leanest), default=None)

    def extent(self, sizes: Sizes) -> int:
        """A measure of the batch: the bytes that forward makes."""
        graph = self._program.joint.graph
        forward = graph.ops[: graph.position[cut]] if (cut := cut_of(graph)) else graph.ops
        made = (value for op in forward if not op.is_view for value in op.values)
        return remembered(self._extents, sizes, lambda: 1 + sum(value.nbytes(sizes) for value in made))

    def results_bytes(self, sizes: Sizes) -> int:
        return 0 if self.has_backward else sum(value.nbytes(sizes) for value in self._program.joint.graph.returned)

    def _known(self, sizes: Sizes, room: Room) -> _Choice | None:
        figures = {x: self._figures(x, sizes) for x in self._choices.values() if is_right_for(x.runner.plan, sizes)}
        figures = {choice: each for choice, each in figures.items() if self._is_allowed(each.peak, room)}
        if fitting := [choice for choice, each in figures.items() if each.peak_in(room) <= room.aim]:
            best = min(fitting, key=lambda choice: figures[choice].seconds)
            tried = max(max(each.asked, each.taken) for each in figures)
            has_more_room = room.aim - best.runner.plan.estimate.held > policy().replanned_room * tried
            return best if best.is_fastest or not has_more_room else None
        leanest = [each for each in figures if each.is_leanest and not has_outgrown(each.runner.plan, sizes)]
        return min(leanest, key=lambda choice: figures[choice].peak, default=None)

    def _is_allowed(self, peak: int, room: Room) -> bool:
        """A plan over the whole of a given budget is an error, and "auto" runs it all the same."""
        return peak <= room.budget or not isinstance(self.budget, int)

    def _planned(self, sizes: Sizes, args: Sequence[Any], room: Room) -> _Choice:
        def peak(planned: Plan) -> int:
            return planned.estimate.peak + int(room.waiting * _need(planned.graph, planned.estimate).saved)

        roomy = int(policy().streaming_share * room.aim) if self._program.fragments else room.aim
        aims = sorted({limit for limit in (roomy, room.aim, room.most) if limit < room.budget})
        # Room that a streamed plan leaves is not idle: it holds weights, and absorbs the allocator's fragments.
        goal = Goal(
            room.budget, aims=tuple(aims), patience=policy().streaming_patience if self._program.fragments else 1
        )
        # A hook may also keep the gradient, so a budget in bytes does not count on its being dropped.
        around = Around(self.calls, room.adds and self._program.is_worth_planning_to_add(args))

        def check(planned: Plan) -> None:
            if peak(planned) > room.most:
                self._program.ask_for_room(args)
            if isinstance(self.budget, int):
                _check_budget(room.budget, planned)

        runner = self._program.new_runner(
            sizes, args, around, lambda plan_for: plan_for(goal), check, min(room.most, room.budget)
        )
        held = runner.plan.estimate.held
        choice = self._choices[runner] = _Choice(runner, min(room.aim, room.budget) - held, peak(runner.plan) - held)
        return choice

    def _figures(self, choice: _Choice, sizes: Sizes) -> _Figures:
        def figures() -> _Figures:
            plan = choice.runner.plan
            estimate = self._program.estimate(plan, sizes)
            adding = estimate.held + _working_if_adding(plan.graph, estimate, choice.runner.addable)
            return _Figures(estimate.peak, adding, estimate.seconds, _need(plan.graph, estimate))

        return remembered(choice.figures, sizes, figures)


def _need(graph: Graph, estimate: Estimate) -> Need:
    if (cut := cut_of(graph)) is None:
        return Need(estimate.working, 0)
    at = estimate.ops.index(cut)
    tangents = sum(each.nbytes for each in estimate.lifetimes if each.value in cut.values)
    return Need(estimate.working, estimate.live[at] - tangents)


def _working_if_adding(graph: Graph, estimate: Estimate, addable: Sequence[int]) -> int:
    """Each of these gradients is freed once it is finished, since it goes into the existing one."""
    last = {graph.root(x): at for at, op in enumerate(estimate.ops) for x in (*op.operands, *op.values)}
    added = {graph.root(graph.outputs[position]) for position in addable}
    freed = [0] * (len(estimate.ops) + 1)
    for lifetime in (each for each in estimate.lifetimes if each.value in added):
        freed[last.get(lifetime.value, lifetime.last) + 1] += lifetime.nbytes
    return max((live - gone for live, gone in zip(estimate.live, accumulate(freed), strict=False)), default=0)


def _check_budget(budget: int, planned: Plan) -> None:
    if (estimate := planned.estimate).peak > budget:
        lines = [
            f"the budget of {size_text(budget)} cannot be met: the lowest peak that lowtide can reach is "
            f"{size_text(estimate.peak)} ({estimate.peak} bytes). It holds",
            f"{size_text(estimate.held)} of weights, state and inputs",
            *(f"{size_text(x.nbytes)} {x.type} from {x.op} at {x.source}" for x in tensors_at_peak(planned)[:5]),
        ]
        raise BudgetError("\n  ".join(lines), estimate.peak)


def _warn_of_excess(over: int, room: Room) -> None:
    later = "" if room.is_foreseen else " Later steps leave it more room if they can."
    warn_once(
        f"over {room.budget} {room.is_foreseen}",
        f"a step goes {size_text(over)} over its budget of {size_text(room.budget)}, in a graph's leanest plan. "
        f"{size_text(max(0, room.budget - room.most))} are taken by other things, such as optimizer state, gradients "
        f"and what other graphs and eager code have saved.{later}",
    )
