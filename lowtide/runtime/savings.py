"""Keeps a function's memory saving when it is planned again, or warns that the saving is lost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from types import CodeType
from typing import Any
from weakref import WeakValueDictionary

from lowtide.compat.frames import next_graph_site
from lowtide.errors import warn_once
from lowtide.options import Options
from lowtide.remarks import Refusal
from lowtide.search.planner import Plan
from lowtide.units import size_text

# Working memory that is higher by less than this share, or than these bytes, is as good as level.
_RISE, _RISE_BYTES = 0.15, 1 << 20

_histories: WeakValueDictionary[Any, Savings] = WeakValueDictionary()
_serial = count()


@dataclass(frozen=True)
class _Saving:
    """A plan's working bytes without and with its rewrites. The plan itself would keep its graph alive."""

    before: int
    after: int
    seconds: float
    rules: frozenset[str]
    refusals: frozenset[tuple[str, str]]

    @property
    def saved(self) -> int:
        return self.before - self.after

    def loses(self, earlier: _Saving) -> bool:
        """Whether this plan has lost most of `earlier`'s saving, and needs more memory as a result.

        A tiny batch that is not worth a rewrite loses the saving too, but that is harmless.
        """
        expected = earlier.saved * min(1, self.before / max(1, earlier.before))
        is_lost = _has_risen(earlier.before, earlier.after) and self.saved < expected / 2
        has_cause = not earlier.rules <= self.rules or not self.refusals <= earlier.refusals
        return is_lost and has_cause and _has_risen(self.after, earlier.after)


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

    def kept(self, plan: Plan, replan: Callable[[int], Plan]) -> Plan:
        """`plan`, or one with less memory if a short batch would otherwise need more than a full one did.

        That happens when the short batch does not repay the full batch's rewrites. `replan` takes a byte budget. Its
        plan is used if it needs no more time or memory than the full batch's.
        """
        best = self._best
        if best is None or plan.before.working > best.before or not _has_risen(plan.estimate.working, best.after):
            return plan
        leaner = replan(plan.estimate.held + best.after)
        is_as_good = not _has_risen(leaner.estimate.working, best.after) and leaner.estimate.seconds <= best.seconds
        return leaner if is_as_good else plan

    def note(self, plan: Plan, refusals: Sequence[Refusal]) -> None:
        """`refusals` are those from before planning, such as a graph break."""
        refusals = [*refusals, *plan.refusals]
        rules = frozenset(each.rule for each in plan.rewrites)
        sites = frozenset(map(_site, refusals))
        saving = _Saving(plan.before.working, plan.estimate.working, plan.estimate.seconds, rules, sites)
        if (best := self._best) and saving.loses(best):
            new = [each for each in refusals if _site(each) not in best.refusals]
            warn_once(
                self._topic,
                f"a new compilation has lost most of the saving: it works in {size_text(saving.after)}, where an "
                f"earlier one worked in {size_text(best.after)}. {_cause(new, best.rules - rules)}",
            )
        elif best is None or saving.saved > best.saved:
            self._best = saving


def _has_risen(working: int, earlier: int) -> bool:
    return working - earlier > max(_RISE * earlier, _RISE_BYTES)


def _site(refusal: Refusal) -> tuple[str, str]:
    """What identifies a refusal across shapes. The reason is left out, because it names sizes."""
    return refusal.rule, refusal.source


def _cause(refusals: Sequence[Refusal], lost: frozenset[str]) -> str:
    if not refusals:
        return f'The cost model no longer takes {" or ".join(sorted(lost))}; budget="min" lets it spend more time.'
    refusal = next((each for each in refusals if each.rule in {"capture", *lost}), refusals[0])
    where, hint = refusal.source and f" at {refusal.source}", refusal.hint and f"; {refusal.hint}"
    return f"The cause is that {refusal.reason}{where}{hint}."
