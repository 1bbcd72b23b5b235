"""The peak of a step that runs as several graphs: their forwards in order, and then their backwards in reverse."""

from __future__ import annotations

from collections.abc import Sequence

from lowtide.graph.intrinsics import cut_of
from lowtide.graph.ir import Graph
from lowtide.model.estimate import Estimate
from lowtide.report.record import Input, Recording


def peaks_in_step(recording: Recording, *, rewritten: bool) -> list[int]:
    """For each graph that ran, the most bytes above the step's weights, state and inputs while it did."""
    parts = [
        _Part(plan.graph, plan.estimate, inputs) if rewritten else _Part(plan.unrewritten, plan.before, inputs)
        for plan, inputs in recording.runs
    ]
    peaks = []
    for index, part in enumerate(parts):
        saved = sum(earlier.saved + earlier.saved_inputs for earlier in parts[:index])
        gradients = sum(later.gradients for later in parts[index + 1 :])
        # Only the last graph's outputs reach the user. The others' are dropped once the next graph has run.
        dropped = part.unsaved_outputs if index + 1 < len(parts) else 0
        forward = max(part.forward, default=0) + part.computed_inputs
        backward = max(part.backward) + part.saved_inputs + gradients - dropped if part.backward else 0
        peaks.append(saved + max(forward, backward))
    return peaks


class _Part:
    def __init__(self, graph: Graph, estimate: Estimate, inputs: Sequence[Input]) -> None:
        cut = cut_of(graph)
        at = estimate.ops.index(cut) if cut else len(estimate.ops)
        self.forward, self.backward = estimate.live[:at], estimate.live[at:]
        later = graph.ops[graph.position[cut] + 1 :] if cut else ()
        read = {graph.root(value) for op in later for value in op.operands}
        crossing = [lifetime for lifetime in estimate.live_at(at) if lifetime.first < at]
        self.saved = sum(lifetime.nbytes for lifetime in crossing if lifetime.value in read)
        self.unsaved_outputs = sum(lifetime.nbytes for lifetime in crossing) - self.saved
        tensors = [value for value in graph.inputs if value.dtype]
        computed = [(value, each.nbytes) for value, each in zip(tensors, inputs, strict=False) if each.is_computed]
        self.computed_inputs = sum(nbytes for _, nbytes in computed)
        self.saved_inputs = sum(nbytes for value, nbytes in computed if value in read)
        # The gradient of a computed input is the tangent of an earlier graph, which counts it.
        pairs = zip(graph.inputs, graph.outputs, strict=False) if cut else ()
        passed_on = {value for value, _ in computed}
        kept = {graph.root(gradient) for value, gradient in pairs if gradient is not None and value not in passed_on}
        self.gradients = sum(lifetime.nbytes for lifetime in estimate.lifetimes if lifetime.value in kept)
