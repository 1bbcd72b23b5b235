"""What a report's peak, and a byte budget, leave out."""

from __future__ import annotations

from collections.abc import Iterator

from lowtide.graph.intrinsics import CUT
from lowtide.report.holdings import Holdings
from lowtide.runtime.recording import Recording
from lowtide.units import size_text


def coverage(recording: Recording, holdings: Holdings) -> Iterator[str]:
    if not recording.runs:
        return
    subject = "The peak and the budget" if recording.budget else "These figures"
    if (count := len(recording.runs)) > 1:
        yield f"The step runs as {count} graphs. The peak adds up what they hold at once, not the code between them."
        if recording.budget:
            yield (
                "The budget bounds each graph alone, with the weights, state and inputs that it reads: not what the "
                "other graphs read, save for backward or leave as gradients."
            )
    seen = {given.storage for _, inputs in recording.runs for given in inputs}
    if trained := _bytes_trained_outside(recording, holdings):
        state = sum(storage.nbytes() for key, storage in holdings.optimizer_state.items() if key not in seen)
        amount = size_text(state) if state else f"for Adam, {size_text(2 * trained)}"
        yield (
            f"{subject} cover forward, backward and one set of gradients. The optimizer is outside what lowtide sees: "
            f"its state ({amount}) and its temporaries come on top. To count them, compile the whole step."
        )
    if unread := sum(storage.nbytes() for key, storage in holdings.weights.items() if key not in seen):
        yield f"{subject} leave out {size_text(unread)} of weights that no graph reads."
    if not recording.has_data:
        yield (
            "The tensors have no data, so nothing ran and no kernel was generated. A GPU's context, its libraries' "
            "workspaces and its allocator's unused blocks are not counted."
        )


def _bytes_trained_outside(recording: Recording, holdings: Holdings) -> int:
    """The bytes of the weights that an optimizer outside the graphs trains: 0 unless they only get gradients here."""
    weights, differentiates = {}, False
    for plan, inputs in recording.runs:
        graph = plan.unrewritten
        differentiates |= any(op.target is CUT or op.origin.backward for op in graph.ops)
        for value, given in zip((value for value in graph.inputs if value.dtype), inputs, strict=False):
            if holdings.kind(given) == "weights":
                if value in graph.written:
                    return 0
                weights[given.storage] = given.nbytes * given.requires_grad
    return sum(weights.values()) if differentiates else 0
