"""One run of a head, for some results or gradients: on as few rows as it can, and compiled if that pays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lowtide.compat.subclass import as_on_a_new_thread
from lowtide.lazy.calls import Call, Ref, Source, needed_by, replay
from lowtide.lazy.edits import with_edits_merged
from lowtide.lazy.programs import Outcome, run
from lowtide.lazy.rows import with_fewer_rows
from lowtide.policy import policy

if TYPE_CHECKING:
    from lowtide.lazy.memory import Record


def values_of(records: Sequence[Record], wanted: Sequence[Call]) -> Sequence[Tensor]:
    with as_on_a_new_thread(), torch.no_grad():
        calls = _simplified(records, wanted, differentiates=False)
        # Call by call, an operand and a result are live at once.
        if _is_compiled(records, calls, 2 * max(_elements_made(calls))):
            return _run(records, calls, {}, compiled=True).values
        return replay(needed_by(calls), [Ref(call) for call in calls])


def gradients_of(records: Sequence[Record], tangents: Mapping[Call, Tensor]) -> Mapping[Source, Tensor]:
    """What `tangents` give to the sources. Results that need many rows share one run, and the others get one each."""
    with as_on_a_new_thread():
        given = dict(zip(_simplified(records, list(tangents), differentiates=True), tangents.values(), strict=True))
        alone = {call for call in given if max(_elements_made([call])) <= _small(records)}
        together = [call for call in given if call not in alone]
        groups = [group for group in (together, *([call] for call in given if call in alone)) if group]
        totals: dict[Source, Tensor] = {}
        for group in groups:
            compiled = _is_compiled(records, group, sum(_elements_made(group)))
            outcome = _run(records, [], {call: given[call] for call in group}, compiled=compiled)
            _add(totals, outcome.gradients, is_only=len(groups) == 1)
            del outcome
        return totals


def _run(
    records: Sequence[Record], wanted: Sequence[Call], tangents: Mapping[Call, Tensor], *, compiled: bool
) -> Outcome:
    for_any_batch = compiled and any(record.has_merged_edits for record in records)
    return run(records[0].site, wanted, tangents, compiled=compiled, for_any_batch=for_any_batch)


def _add(totals: dict[Source, Tensor], gradients: Mapping[Source, Tensor | None], *, is_only: bool) -> None:
    for source, gradient in gradients.items():
        if gradient is not None and source in totals:
            totals[source] += gradient
        elif gradient is not None:
            totals[source] = gradient if is_only else gradient.clone()  # it may be a tangent, or another's gradient


def _simplified(records: Sequence[Record], wanted: Sequence[Call], *, differentiates: bool) -> list[Call]:
    """It also counts the run against what the records have left."""
    device = records[0].device
    narrowed = with_fewer_rows(wanted, device, differentiates=differentiates)
    calls = with_edits_merged(narrowed, device, differentiates=differentiates)
    largest = max(_elements_made(calls))
    for record in records:
        record.has_merged_edits |= calls != narrowed
        record.runs_left -= min(1, max(largest / record.like.numel(), policy().least_head_run))
    return calls


def _is_compiled(records: Sequence[Record], wanted: Sequence[Call], elements_uncompiled: int) -> bool:
    if elements_uncompiled <= _small(records):
        return False
    calls = [call for call in needed_by(wanted) if not isinstance(call, Source)]
    writes = sum(call.is_write for call in calls)
    if len(calls) <= policy().most_traced_calls and writes <= policy().most_traced_writes:
        return True
    record = f"a record of {len(calls)} calls, {writes} of them in place"
    records[0].note_lost(f"{record}, which would take too long to compile")
    return False


def _small(records: Sequence[Record]) -> float:
    widest = max((record.like for record in records), key=Tensor.numel)
    return policy().small_result * widest.numel()


def _elements_made(wanted: Sequence[Call]) -> list[int]:
    calls = [call for call in needed_by(wanted) if not isinstance(call, Source) and not call.is_view]
    return [like.numel() for call in calls for like in call.results]
