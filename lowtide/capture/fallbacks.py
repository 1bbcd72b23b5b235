"""Reports code that runs unrewritten: in `explain`, with a warning, or with an error under a byte budget."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from lowtide.errors import BudgetError, LowtideError, warn_once
from lowtide.options import Options
from lowtide.remarks import Edit, Refusal, note_refusal
from lowtide.runtime.steps import has_reached_a_loss
from lowtide.units import size_text

_MOST_FAILURES = 3


def fall_back(why: Refusal, options: Options, *, has_warned: bool = False) -> None:
    """Report that code is about to run unrewritten. Call it before every such run."""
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
    """A function that Dynamo could not resume after a break. `nbytes` is the largest tensor it was seen to make."""

    name: str
    source: str
    place: str
    nbytes: int
    is_sharded: bool  # by FSDP2, whose hooks end the graph at every layer

    @property
    def refusal(self) -> Refusal:
        reason = f"{self.name} runs eagerly, and what it calls is compiled piece by piece"
        hint = Edit("keep the head and the loss together in a function that has no break")
        return Refusal("capture", f"graph break inside {self.place}: {reason}", self.source, hint)


@dataclass
class Fallbacks:
    """For one compiled callable, the frames that Dynamo does not run as graphs, keyed by their code."""

    options: Options
    code: Any = None  # of the function that the user handed over
    skipped: dict[Any, SkippedFrame] = field(default_factory=dict)
    at_limit: dict[Any, Refusal] = field(default_factory=dict)
    bookkeeping: set[Any] = field(default_factory=set)  # calls from skipped frames that stay uncompiled
    failures: Counter[Any] = field(default_factory=Counter)  # in a row
    calls: int = 0  # that have returned
    lapses: list[str] = field(default_factory=list)  # warnings that wait, since Dynamo would wrap one that raises

    def after_conversion(self, code: Any) -> None:
        self.failures.pop(code, None)
        while self.lapses:
            warn_once(lapse := self.lapses.pop(0), lapse)
        self.check_skipped()

    def leaves_to_handler(self, code: Any) -> bool:
        """Note that an op failed during tracing, and say whether to run just this call uncompiled, for its handler.

        One bad batch is no reason to give up on the function, but many failures in a row are.
        """
        self.failures[code] += 1
        if self.failures[code] <= _MOST_FAILURES:
            _report(Refusal("capture", "an op failed as it was traced, so that call ran as written, for its handler"))
        return self.failures[code] <= _MOST_FAILURES

    def check_skipped(self) -> None:
        """Report the skipped frames.

        Inner ones that make no tensor get no warning by default: most of them only log.
        """
        budget = self.options.budget
        for code, frame in self.skipped.items():
            if isinstance(budget, int) and frame.nbytes > budget:
                fall_back(frame.refusal, self.options)
            elif not frame.is_sharded and (isinstance(budget, int) or frame.nbytes or code is self.code):
                _report(frame.refusal)
            else:
                note_refusal(frame.refusal)

    def under_stance(self, stance: str) -> None:
        _report(Refusal("capture", f'under torch.compiler\'s stance "{stance}", calls may run without lowtide'))

    def after_call(self) -> None:
        """A loop over sharded layers loses nothing by running eagerly, unless the head is in it too."""
        self.calls += 1
        loops = [frame for frame in self.skipped.values() if frame.is_sharded and frame.nbytes]
        if loops and torch.is_grad_enabled() and not has_reached_a_loss():
            _report(loops[0].refusal)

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
