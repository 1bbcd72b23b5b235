"""What a report's peak leaves out."""

from __future__ import annotations

from collections.abc import Iterator

from lowtide.graph.intrinsics import CUT
from lowtide.report.holdings import Holdings
from lowtide.report.step import unread_bytes
from lowtide.runtime.recording import Recording
from lowtide.units import size_text


def coverage(recording: Recording, holdings: Holdings) -> Iterator[str]:
    if not recording.runs:
        return
    is_measured = any(run.is_in_job and run.in_use for run in recording.runs)
    if (count := len(recording.runs)) > 1 and is_measured:
        yield f"The step runs as {count} graphs. What the code between them keeps is counted, but not its temporaries."
    elif count > 1:
        yield f"The step runs as {count} graphs. The peak adds up what they hold at once, not the code between them."
    if holdings.job:
        yield "These figures cover the optimizer's state and its update, whose temporaries are a guess."
    elif trained := _bytes_trained_outside(recording, holdings):
        state = unread_bytes(holdings.optimizer_state, recording)
        amount = size_text(state) if state else f"for Adam, {size_text(2 * trained)}"
        yield (
            "These figures cover forward, backward and one set of gradients. The optimizer is outside what lowtide "
            f"sees: its state ({amount}) and its temporaries come on top. To count them, compile the whole step."
        )
        if recording.budget:
            yield "The budget counts that state once it exists, and the step is then planned again."
    if not holdings.job and (unread := unread_bytes(holdings.weights, recording)):
        yield f"These figures leave out {size_text(unread)} of weights that no graph reads."
    if not all(run.has_data for run in recording.runs):
        yield (
            "The tensors have no data, so nothing ran and no kernel was generated. A GPU's context, its libraries' "
            "workspaces and its allocator's unused blocks are not counted."
        )


def _bytes_trained_outside(recording: Recording, holdings: Holdings) -> int:
    """The bytes of the weights that an optimizer outside the graphs trains: 0 unless they only get gradients here."""
    weights, differentiates = {}, False
    for run in recording.runs:
        graph = run.plan.unrewritten
        differentiates |= any(op.target is CUT or op.origin.backward for op in graph.ops)
        for value, given in zip((value for value in graph.inputs if value.dtype), run.inputs, strict=False):
            if holdings.kind(given) == "weights":
                if value in graph.written:
                    return 0
                weights[given.storage] = given.nbytes * given.requires_grad
    return sum(weights.values()) if differentiates else 0
