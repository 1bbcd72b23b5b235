"""The parts of a step's peak that no graph makes, as rows like those of the graphs' tensors."""

from __future__ import annotations

from collections.abc import Iterator

from lowtide.report.step import KINDS, Moment, earlier_gradients
from lowtide.runtime.recording import Recording
from lowtide.runtime.tensors import LiveTensor

_TO_THE_HOST = 'a budget in bytes, or offload="gradients", moves them to the host'


def around_the_graphs(recording: Recording, moment: Moment) -> Iterator[LiveTensor]:
    live = dict(zip(KINDS, moment.live, strict=True))
    if moment.run == len(recording.runs):
        yield LiveTensor(live["gradients"], "gradients", "backward", "", "", f"the update reads them; {_TO_THE_HOST}")
        cure = "give the optimizer fused=True, or give it to apply_passes"
        yield LiveTensor(live["temporaries"], "temporaries", "the update", "", "", f"the update makes them; {cure}")
    else:
        earlier, why = sum(earlier_gradients(recording).values()), f"this batch adds to them; {_TO_THE_HOST}"
        yield LiveTensor(earlier, "gradients", "earlier batches", "", "", why)
    breaks = (each.source for each in recording.refusals if each.rule == "capture" and each.source)
    why = "the allocator held them as a graph began: what eager code saved, workspaces, and the program's other tensors"
    yield LiveTensor(live["outside"], "outside", "uncompiled code", "", next(breaks, "") if moment.run else "", why)
