"""Forward copies a mask that backward reads, since the caller may change it. A stack's layers share one copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from torch.utils.weak import WeakIdKeyDictionary

from lowtide.compat.autograd import version_of


class SharedCopies:
    """For one pass through the layers."""

    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()

    def share(self, saved: list[Any], sources: Mapping[int, int], inputs: Sequence[Any]) -> None:
        """`sources` has, for each copy among `saved`, the position of its input."""
        for index, position in sources.items():
            if (tensor := inputs[position]).is_inference():
                continue
            by_version = self._copies.setdefault(tensor, WeakValueDictionary())
            saved[index] = by_version.setdefault(version_of(tensor), saved[index])
