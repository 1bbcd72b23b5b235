"""Live memory over a step. If it runs as several graphs, their forwards come in order, and backwards in reverse."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from lowtide.cost.estimate import Estimate
from lowtide.graph.intrinsics import cut_of
from lowtide.graph.ir import Graph
from lowtide.report.holdings import Holdings
from lowtide.report.roles import roles_in
from lowtide.runtime.recording import Input, Recording

KINDS = ("weights", "state", "inputs", "gradients", "activations", "temporaries")


class Moment(NamedTuple):
    """One kernel of the graph that ran as number `run`: its predicted time, and the bytes live for each of `KINDS`."""

    run: int
    kernel: int
    seconds: float
    live: tuple[int, ...]

    @property
    def total(self) -> int:
        return sum(self.live)


def held_in_step(recording: Recording, holdings: Holdings, *, rewritten: bool) -> Counter[str]:
    """The bytes of each kind that the graphs read and do not make."""
    held: Counter[str] = Counter()
    for given in {each.storage: each for _, inputs in recording.runs for each in inputs}.values():
        held[holdings.kind(given)] += 0 if given.is_computed else given.nbytes
    if rewritten:  # less what is offloaded
        held["state"] -= sum(plan.before.held - plan.estimate.held for plan, _ in recording.runs)
    return held


def moments_in_step(recording: Recording, holdings: Holdings, *, rewritten: bool) -> list[Moment]:
    parts = [
        _Part(*((plan.graph, plan.estimate) if rewritten else (plan.unrewritten, plan.before)), inputs, holdings)
        for plan, inputs in recording.runs
    ]
    held = held_in_step(recording, holdings, rewritten=rewritten)
    forward: list[Moment] = []
    backward: list[Moment] = []
    for run, part in enumerate(parts):
        saved = sum(earlier.saved + earlier.saved_inputs for earlier in parts[:run])
        gradients = sum(later.gradients for later in parts[run + 1 :])
        # Only the last graph's outputs reach the user. The others' are dropped once the next graph has run.
        dropped = part.unsaved_outputs if run + 1 < len(parts) else 0
        forward += part.moments(run, range(part.turn), held, activations=saved + part.computed_inputs)
        later = range(part.turn, len(part.estimate.ops))
        activations = saved + part.saved_inputs - dropped
        backward[:0] = part.moments(run, later, held, activations=activations, gradients=gradients)
    return forward + backward


class _Part:
    def __init__(self, graph: Graph, estimate: Estimate, inputs: Sequence[Input], holdings: Holdings) -> None:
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
        kept = {graph.root(gradient) for value, gradient in pairs if gradient is not None and value not in passed_on}
        self.gradients = sum(lifetime.nbytes for lifetime in estimate.lifetimes if lifetime.value in kept)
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
            live["temporaries"] += self.estimate.scratch[kernel]
            # Compiled code can need less than the lifetimes add up to. Subtract that from the shortest-lived kinds
            # first.
            owed = 0
            for kind in reversed(KINDS):
                live[kind], owed = max(0, live[kind] + owed), min(0, live[kind] + owed)
            yield Moment(run, kernel, self.estimate.times[kernel], tuple(live.values()))
