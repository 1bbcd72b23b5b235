"""Forward copies a mask that backward reads, since the caller may change it. A stack's layers share one copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lowtide.compat.autograd import version_of
from lowtide.compat.dataless import has_data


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
            earlier = by_version.get(version_of(tensor))
            # A write through `.data` changes no version. Only a CPU can look for one without waiting.
            if earlier is not None and not (tensor.is_cpu and has_data(tensor) and not torch.equal(earlier, tensor)):
                saved[index] = earlier
            by_version[version_of(tensor)] = saved[index]
