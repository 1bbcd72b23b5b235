"""Asks the search for rewrites that a tiny program is not worth."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lowtide.policy import changed_policy
from lowtide.search.pick import preferring
from lowtide.search.restructuring import CHANGES


@contextmanager
def forcing_parts(samples: int) -> Iterator[None]:
    """The whole model runs on parts of `samples`, if it can."""
    with preferring(lambda setting: setting.is_in_parts), changed_policy(part_samples=samples):
        yield


@contextmanager
def forcing_layer_loops() -> Iterator[None]:
    """Each layer runs on parts, if it can."""
    with preferring(lambda setting: not setting.is_in_parts), preferring(lambda setting: "parts" in setting.rules):
        yield


@contextmanager
def forcing_tiles(**changes: Any) -> Iterator[None]:
    """Convolutions run on tiles, however small their images are. `changes` are to the policy."""
    small = {"tiled_bytes": 0, "shortest_axis": 4, "narrow_images": (1 / 48,), "most_halo": 1, "min_slowdown": 8}
    with preferring(lambda setting: "tiles" in setting.rules), changed_policy(**small | changes):
        yield


@contextmanager
def forcing_mask_runs() -> Iterator[None]:
    """A mask is made in runs, however little that saves."""
    with preferring(lambda setting: "mask_runs" in setting.rules), changed_policy(mask_worthwhile=0):
        yield


@contextmanager
def forcing_restructuring() -> Iterator[None]:
    """A program's form is changed wherever it can be, however small its tensors are."""
    is_changed = preferring(lambda setting: not setting.rules.isdisjoint(CHANGES))
    with is_changed, changed_policy(restructured_bytes=1, dwarfing=1.5):
        yield
