"""Makes the search take rewrites that a tiny program is not worth."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from lowtide.policy import changed_policy
from lowtide.search import in_parts, planner
from lowtide.search.beam import Search
from lowtide.search.objective import Objective
from lowtide.search.restructuring import CHANGES


@contextmanager
def forcing_parts(samples: int) -> Iterator[None]:
    """The whole model runs on parts of `samples`, if it can."""
    with ExitStack() as stack:
        stack.enter_context(_preferring(lambda setting: any(each.form for each in setting.choices.values())))
        stack.enter_context(patch.object(in_parts, "_could_win", lambda *_: True))
        stack.enter_context(patch.object(in_parts._InParts, "_part_sizes", lambda *_: [samples]))
        yield


@contextmanager
def forcing_layer_loops() -> Iterator[None]:
    """Each layer runs on parts, if it can."""
    has_parts = _preferring(lambda setting: any(each.rule == "parts" for each in setting.candidate.rewrites))
    with has_parts, patch.object(planner, "search_in_parts", lambda *_: None):
        yield


@contextmanager
def forcing_mask_runs() -> Iterator[None]:
    """A mask is made in runs, however little that saves."""
    with changed_policy(mask_worthwhile=0), patch.object(Search, "_pays", lambda *_: True):
        yield


@contextmanager
def forcing_restructuring() -> Iterator[None]:
    """A program's form is changed wherever it can be, however small its tensors are."""
    is_changed = _preferring(lambda setting: any(each.rule in CHANGES for each in setting.candidate.rewrites))
    with is_changed, changed_policy(restructured_bytes=1, dwarfing=1.5):
        yield


def _preferring(is_wanted: Callable[[Any], bool]) -> Any:
    usual = Objective.best

    def best(self: Objective, points: Any) -> Any:
        return usual(self, [each for each in points if hasattr(each, "candidate") and is_wanted(each)] or points)

    return patch.object(Objective, "best", best)
