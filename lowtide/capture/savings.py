"""A warning for when code that had a lean plan is planned again, and most of the saving is gone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from types import CodeType
from typing import Any
from weakref import WeakValueDictionary

from lowtide.compat.frames import next_graph_site
from lowtide.errors import warn_once
from lowtide.options import Options
from lowtide.passes.search import Plan
from lowtide.report.record import Refusal
from lowtide.report.units import size_text

# A short batch that is not worth a rewrite loses the saving too, and harms nobody. So working memory must also rise.
_RISE, _RISE_BYTES = 1.5, 1 << 20

_histories: WeakValueDictionary[Any, Savings] = WeakValueDictionary()
_serial = count()


@dataclass(frozen=True)
class _Saving:
    """A plan's working bytes without and with its rewrites. The plan itself would keep its graph alive."""

    before: int
    after: int
    rules: frozenset[str]
    refusals: frozenset[tuple[str, str]]

    @property
    def saved(self) -> int:
        return self.before - self.after

    def loses(self, earlier: _Saving) -> bool:
        expected = earlier.saved * min(1, self.before / max(1, earlier.before))
        has_risen = self.after > max(_RISE * earlier.after, earlier.after + _RISE_BYTES)
        is_otherwise = not earlier.rules <= self.rules or not self.refusals <= earlier.refusals
        return has_risen and is_otherwise and earlier.saved > earlier.after / 2 and self.saved < expected / 2


class Savings:
    """The best plan so far among the graphs that Dynamo has made of one function."""

    def __init__(self, code: CodeType | None = None) -> None:
        self._code = code  # held, so that no other code gets its id
        self._topic = f"saving {next(_serial)}"
        self._best: _Saving | None = None

    @classmethod
    def of_next_graph(cls, options: Options, *, has_backward: bool) -> Savings:
        if (site := next_graph_site()) is None:
            return cls()
        code, number = site
        return _histories.setdefault((id(code), number, options, has_backward), cls(code))

    def note(self, plan: Plan, refusals: Sequence[Refusal]) -> None:
        """`refusals` are those from before planning, such as a graph break."""
        refusals = [*refusals, *plan.refusals]
        rules = frozenset(each.rule for each in plan.rewrites)
        saving = _Saving(plan.before.working, plan.estimate.working, rules, frozenset(map(_site, refusals)))
        if (best := self._best) and saving.loses(best):
            new = [each for each in refusals if _site(each) not in best.refusals]
            warn_once(
                self._topic,
                f"a new compilation has lost most of the saving: it works in {size_text(saving.after)}, where an "
                f"earlier one worked in {size_text(best.after)}. {_cause(new, best.rules - rules)}",
            )
        elif best is None or saving.saved > best.saved:
            self._best = saving


def _site(refusal: Refusal) -> tuple[str, str]:
    """Not its reason, which names sizes."""
    return refusal.rule, refusal.source


def _cause(refusals: Sequence[Refusal], lost: frozenset[str]) -> str:
    if not refusals:
        return f'The cost model no longer takes {" or ".join(sorted(lost))}; budget="min" lets it spend more time.'
    refusal = next((each for each in refusals if each.rule in {"capture", *lost}), refusals[0])
    where, hint = refusal.source and f" at {refusal.source}", refusal.hint and f"; {refusal.hint}"
    return f"The cause is that {refusal.reason}{where}{hint}."
