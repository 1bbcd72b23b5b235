"""Live memory over a step. If it runs as several graphs, their forwards come in order, and backwards in reverse."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from lowtide.cost.estimate import Estimate
from lowtide.graph.intrinsics import cut_of
from lowtide.graph.ir import Graph, Value
from lowtide.report.holdings import Holdings
from lowtide.report.roles import roles_in
from lowtide.runtime.recording import Recording
from lowtide.runtime.storages import Input, StorageRef
from lowtide.runtime.tensors import LiveTensor, tensors_at
from lowtide.search.planner import Plan

KINDS = ("weights", "state", "inputs", "gradients", "activations", "temporaries", "outside")


class Moment(NamedTuple):
    """One kernel of the graph that ran as number `run`: its predicted time, and the bytes live for each of `KINDS`.

    An update outside the graphs counts as one more run.
    """

    run: int
    kernel: int
    seconds: float
    live: tuple[int, ...]

    @property
    def total(self) -> int:
        return sum(self.live)


def held_in_step(recording: Recording, holdings: Holdings, plans: Sequence[Plan] | None) -> Counter[str]:
    """The bytes of each kind that the step does not make. `plans` has one for each run; None means unrewritten."""
    held: Counter[str] = Counter()
    for given in recording.inputs:
        held[holdings.kind(given)] += 0 if given.is_computed else given.lasting + (given.hosted if plans is None else 0)
    if holdings.job:
        held["state"] += holdings.job.state
        held["weights"] += unread_bytes(holdings.weights, recording)
    held["weights"] += 0 if plans is None else max((run.kept for run in recording.runs), default=0)
    held["gradients"] += sum(earlier_gradients(recording).values())
    return held


def outside_graphs(recording: Recording, holdings: Holdings) -> list[int]:
    """For each run of training, what a GPU's allocator held as it began, beyond all that this account knows.

    That is what eager code has saved, the libraries' workspaces, other models and whatever else the program keeps.
    """
    if not any(run.is_in_job and run.in_use for run in recording.runs):
        return [0] * len(recording.runs)
    plans = [run.plan for run in recording.runs]
    known, found = held_in_step(recording, holdings, plans).total(), [0]
    known -= holdings.job.to_come if holdings.job else 0
    for run, part in zip(recording.runs, _parts(recording, holdings, plans), strict=True):
        found.append(found[-1] if run.in_use is None else max(0, run.in_use - known - part.computed_inputs))
        known += part.saved + part.saved_inputs
    return found[1:]


def earlier_gradients(recording: Recording) -> dict[StorageRef, int]:
    """By their weights."""
    adding = (each for run in recording.runs if run.is_in_job and run.adds for each in run.inputs)
    return {each.storage: each.lasting for each in adding if each.has_gradient}


def during_the_update(held: Counter[str], holdings: Holdings, outside: int = 0) -> tuple[int, ...]:
    """The bytes of each kind while an optimizer steps outside the step's graphs. Empty if none does."""
    if (job := holdings.job) is None:
        return ()
    live = Counter({**held, "gradients": job.gradients, "temporaries": job.temporaries, "outside": outside})
    return tuple(live[kind] for kind in KINDS)


def unread_bytes(storages: Mapping[StorageRef, int], recording: Recording) -> int:
    read = {given.storage for given in recording.inputs}
    return sum(nbytes for storage, nbytes in storages.items() if storage not in read)


def tensors_in_step(recording: Recording, moment: Moment) -> list[LiveTensor]:
    """Those that the graphs hold at that moment, the largest first: its own graph's, and what earlier ones saved."""
    if moment.run == len(recording.runs):
        return []
    *earlier, own = (run.plan for run in recording.runs[: moment.run + 1])
    cuts = [(plan, cut) for plan in earlier if (cut := cut_of(plan.graph))]
    saved = [each for plan, cut in cuts for each in tensors_at(plan, plan.estimate.ops.index(cut), without=cut.values)]
    return sorted([*tensors_at(own, moment.kernel), *saved], key=lambda tensor: -tensor.nbytes)


def _parts(recording: Recording, holdings: Holdings, plans: Sequence[Plan] | None) -> list[_Part]:
    unrewritten = [(run.plan.unrewritten, run.plan.before) for run in recording.runs]
    graphs = unrewritten if plans is None else [(plan.graph, plan.estimate) for plan in plans]
    copied = {weight.nbytes for step in recording.steps for weight in step.weights if weight.requires_grad}
    return [_Part(*each, run.inputs, holdings, copied) for each, run in zip(graphs, recording.runs, strict=True)]


def moments_in_step(recording: Recording, holdings: Holdings, plans: Sequence[Plan] | None) -> list[Moment]:
    parts, outside = _parts(recording, holdings, plans), outside_graphs(recording, holdings)
    held = held_in_step(recording, holdings, plans)
    existing = earlier_gradients(recording)
    forward: list[Moment] = []
    backward: list[Moment] = []
    for run, part in enumerate(parts):
        saved = sum(earlier.saved + earlier.saved_inputs for earlier in parts[:run])
        # Several calls of a model add into one set of gradients.
        made = {key: size for later in parts[run + 1 :] for key, size in later.gradients.items()}
        gradients = sum(size for key, size in made.items() if key not in existing)
        # Only the last graph's outputs reach the user. The others' are dropped once the next graph has run.
        dropped = part.unsaved_outputs if run + 1 < len(parts) else 0
        forward += part.moments(
            run, range(part.turn), held, activations=saved + part.computed_inputs, outside=outside[run]
        )
        later = range(part.turn, len(part.estimate.ops))
        activations = saved + part.saved_inputs - dropped
        backward[:0] = part.moments(
            run, later, held, activations=activations, gradients=gradients, outside=outside[run]
        )
    if parts and (live := during_the_update(held, holdings, outside[0])):
        backward.append(Moment(len(parts), 0, 0.0, live))
    return forward + backward


class _Part:
    """`copied` are the bytes of weights that a record has copied. Its graph returns their gradients."""

    def __init__(
        self, graph: Graph, estimate: Estimate, inputs: Sequence[Input], holdings: Holdings, copied: Collection[int]
    ) -> None:
        cut = cut_of(graph)
        self.estimate = estimate
        self.turn = at = estimate.ops.index(cut) if cut else len(estimate.ops)
        later = graph.ops[graph.position[cut] + 1 :] if cut else ()
        read = {graph.root(value) for op in later for value in op.operands}
        crossing = [lifetime for lifetime in estimate.live_at(at) if lifetime.first < at]
        self.saved = sum(lifetime.nbytes for lifetime in crossing if lifetime.value in read)
        self.unsaved_outputs = sum(lifetime.nbytes for lifetime in crossing) - self.saved
        self.saved += estimate.scratch[at] if cut else 0  # the rest of an arena
        given = list(zip((value for value in graph.inputs if value.dtype), inputs, strict=False))
        computed = [(value, each.nbytes) for value, each in given if each.is_computed]
        self.computed_inputs = sum(nbytes for _, nbytes in computed)
        self.saved_inputs = sum(nbytes for value, nbytes in computed if value in read)
        # The gradient of a computed input is the tangent of an earlier graph, which counts it.
        pairs = zip(graph.inputs, graph.outputs, strict=False) if cut else ()
        passed_on = {value for value, _ in computed}
        storages = {value: each.storage for value, each in given}
        kept: dict[Value, object] = {
            graph.root(gradient): storages[x] for x, gradient in pairs if gradient is not None and x not in passed_on
        }
        kept |= {} if cut else {x: x for x in map(graph.root, graph.returned) if graph.nbytes(x) in copied}
        self.gradients = {kept[each.value]: each.nbytes for each in estimate.lifetimes if each.value in kept}
        shards = {each.storage: each.lasting for _, each in given if each.shard is not None}
        self.gradients |= {key: nbytes for key, nbytes in shards.items() if key in self.gradients}
        self.gathered = sum(each.nbytes for _, each in given if each.shard is not None)
        roles = roles_in(graph, [value for value, each in given if holdings.kind(each) == "weights"])
        roles |= dict.fromkeys(kept, "gradients")
        changes = {kind: [0] * (len(estimate.ops) + 1) for kind in KINDS}
        for lifetime in estimate.lifetimes:
            changes[roles[lifetime.value]][lifetime.first] += lifetime.nbytes
            changes[roles[lifetime.value]][lifetime.last + 1] -= lifetime.nbytes
        self._stored = {kind: list(accumulate(each)) for kind, each in changes.items()}

    def moments(self, run: int, kernels: range, held: Counter[str], **around: int) -> Iterator[Moment]:
        """`around` is what the other graphs hold meanwhile."""
        for kernel in kernels:
            live = {kind: held[kind] + around.get(kind, 0) + self._stored[kind][kernel] for kind in KINDS}
            live["weights"] += self.gathered
            live["temporaries"] += self.estimate.scratch[kernel]
            # Compiled code can need less than the lifetimes add up to. Subtract that from the shortest-lived kinds
            # first.
            owed = 0
            for kind in reversed(KINDS[:-1]):
                live[kind], owed = max(0, live[kind] + owed), min(0, live[kind] + owed)
            yield Moment(run, kernel, self.estimate.times[kernel], tuple(live.values()))
