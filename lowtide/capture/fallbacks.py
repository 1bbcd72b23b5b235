"""Code that runs unrewritten. `explain` lists it, a warning names it, and a byte budget does not let it pass."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from lowtide.errors import BudgetError, LowtideError, warn_once
from lowtide.options import Options
from lowtide.report.record import Refusal, note_refusal
from lowtide.report.units import size_text


def fall_back(why: Refusal, options: Options, *, has_warned: bool = False) -> None:
    """Call this before each run of such code."""
    if isinstance(options.budget, int):
        raise BudgetError(f"the budget of {size_text(options.budget)} cannot be kept: {_sentence(why)}")
    (note_refusal if has_warned else _report)(why)


def _report(why: Refusal) -> None:
    warn_once(why.reason, _sentence(why))
    note_refusal(why)


def _sentence(why: Refusal) -> str:
    return why.reason + (f" (at {why.source})" if why.source else "") + (f"; {why.hint}." if why.hint else ".")


@dataclass(frozen=True)
class SkippedFrame:
    """A function that Dynamo could not resume after a graph break. `nbytes` is the largest tensor it was seen to make."""

    name: str
    source: str
    place: str
    nbytes: int


@dataclass
class Fallbacks:
    """What Dynamo tells one compiled callable about the frames that it does not run as graphs.

    Its tables are by code object. Dynamo's own marks on those would hold for every other callable too, unannounced.
    """

    options: Options
    whole: bool = False
    skipped: dict[Any, SkippedFrame] = field(default_factory=dict)
    at_limit: dict[Any, Refusal] = field(default_factory=dict)

    def before_skipped(self, frame: SkippedFrame) -> None:
        reason = (
            f"graph break inside {frame.place}: {frame.name} runs eagerly, and what it calls is compiled piece by piece"
        )
        why = Refusal("capture", reason, frame.source, "move the head and the loss into a function of their own")
        budget = self.options.budget
        if isinstance(budget, int) and frame.nbytes > budget:
            fall_back(why, self.options)
        elif isinstance(budget, int) or frame.nbytes:
            _report(why)
        else:  # as far as is known, it only passes tensors on
            note_refusal(why)

    def before_limit(self, why: Refusal) -> None:
        if self.options.strict and not isinstance(self.options.budget, int):
            raise LowtideError(_sentence(why))
        fall_back(why, self.options)

    def after_rerun(self, error: str, *, may_be_handled: bool) -> None:
        """The graph raised `error`, and its code then ran to the end as written."""
        if may_be_handled:
            _report(Refusal("capture", f"a graph raised {error}, so that call ran again as written, for its handler"))
        elif self.options.strict:
            raise LowtideError(f"a graph raised {error}, which its code does not raise as written")
        else:
            _report(Refusal("capture", f"a graph raised {error}, so that call ran as written, which does not raise it"))
