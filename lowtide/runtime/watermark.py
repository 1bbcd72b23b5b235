"""A GPU's peak during training. The allocator's counter is only read, so the user's own statistics stay as they are."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Measured(NamedTuple):
    """If it is not `exact`, earlier work had set the counter, and training has stayed at or below that."""

    nbytes: int
    exact: bool


class Watermark:
    """The user may reset the counter at any time, so it is read often. A change in it is the work since the start."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._highest = device, 0
        self._at_first = torch.cuda.max_memory_allocated(device)

    def read(self) -> Measured:
        if (now := torch.cuda.max_memory_allocated(self.device)) != self._at_first:
            self._highest = max(self._highest, now)
        return Measured(self._highest or now, bool(self._highest))
