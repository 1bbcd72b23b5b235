"""What the models know of a GPU. All of it is fixed by the card's model, so equal cards give equal plans."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class Gpu:
    capability: tuple[int, int]
    processors: int
    threads_per_processor: int
    bandwidth: float  # the data sheet's, in bytes per second
    cache: int
    memory: int = 79 << 30


H100 = Gpu((9, 0), 132, 2048, 3.352e12, 50 << 20)


def gpu_of(device: torch.device) -> Gpu:
    """A tensor that is not on an NVIDIA card is planned for this machine's card, or for an H100 if it has none."""
    if not (torch.version.cuda and torch.cuda.is_available()):
        return H100
    return _card(device.index if device.type == "cuda" and device.index is not None else torch.cuda.current_device())


@cache
def _card(index: int) -> Gpu:
    card = torch.cuda.get_device_properties(index)
    transfers = 2 * 1000 * card.memory_clock_rate  # two in each cycle, and the rate is in kHz
    return Gpu(
        (card.major, card.minor),
        card.multi_processor_count,
        card.max_threads_per_multi_processor,
        transfers * card.memory_bus_width / 8 or H100.bandwidth,  # an integrated GPU reports none
        card.L2_cache_size,
        card.total_memory,
    )
