"""What the models know of a GPU. All of it is fixed by the card's model, so equal cards give equal plans."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class Gpu:
    """`capability` is the generation, as its `maker` numbers them."""

    capability: tuple[int, int]
    processors: int
    threads_per_processor: int
    bandwidth: float  # the data sheet's, in bytes per second
    cache: int
    memory: int = 79 << 30
    maker: str = "nvidia"
    name: str = ""


H100 = Gpu((9, 0), 132, 2048, 3.352e12, 50 << 20)

# By the names that `lowtide fit` takes. From the data sheets, with the memory that the driver leaves to programs.
CARDS = {
    "h100": H100,
    "h200": Gpu((9, 0), 132, 2048, 4.8e12, 50 << 20, 139 << 30),
    "b200": Gpu((10, 0), 148, 2048, 8e12, 126 << 20, 178 << 30),
    "a100": Gpu((8, 0), 108, 2048, 2.039e12, 40 << 20, 79 << 30),
    "a100-40": Gpu((8, 0), 108, 2048, 1.555e12, 40 << 20, 39 << 30),
    "l40s": Gpu((8, 9), 142, 1536, 864e9, 96 << 20, 44 << 30, name="L40S"),
    "l4": Gpu((8, 9), 58, 1536, 300e9, 48 << 20, 22 << 30, name="L4"),
    "a10": Gpu((8, 6), 72, 1536, 600e9, 6 << 20, 22 << 30, name="A10"),
    "t4": Gpu((7, 5), 40, 1024, 320e9, 4 << 20, 29 << 29),
    "5090": Gpu((12, 0), 170, 1536, 1.792e12, 96 << 20, 31 << 30),
    "4090": Gpu((8, 9), 128, 1536, 1.008e12, 72 << 20, 47 << 29),
    "3090": Gpu((8, 6), 82, 1536, 936e9, 6 << 20, 47 << 29),
}

# Intel's and Apple's GPUs do not report their bandwidth. These are rough figures for one core, in bytes per second.
_XE_CORE_BANDWIDTH, _APPLE_CORE_BANDWIDTH = 22e9, 10e9


def gpu_of(device: torch.device) -> Gpu:
    """A tensor that is on none of this machine's cards is planned for its CUDA card, or for an H100 if it has none."""
    if device.type == "xpu" and torch.xpu.is_available():
        return _intel_card(device.index)
    if device.type == "mps" and torch.mps.is_available():
        return _apple_card()
    if not torch.cuda.is_available():
        return H100
    is_named = device.type == "cuda" and device.index is not None
    return _cuda_card(device.index if is_named else torch.cuda.current_device())


@cache
def _cuda_card(index: int) -> Gpu:
    """ROCm answers under CUDA's name."""
    card = torch.cuda.get_device_properties(index)
    transfers = 2 * 1000 * card.memory_clock_rate  # two in each cycle, and the rate is in kHz
    return Gpu(
        (card.major, card.minor),
        card.multi_processor_count,
        card.max_threads_per_multi_processor,
        transfers * card.memory_bus_width / 8 or H100.bandwidth,  # an integrated GPU reports none
        card.L2_cache_size,
        card.total_memory,
        "amd" if torch.version.hip else "nvidia",
        card.name,
    )


@cache
def _intel_card(index: int) -> Gpu:
    card = torch.xpu.get_device_properties(index)
    cores, generation = card.gpu_subslice_count, (int(card.has_subgroup_matrix_multiply_accumulate), 0)
    return Gpu(generation, cores, 1024, cores * _XE_CORE_BANDWIDTH, 16 << 20, card.total_memory, "intel")


@cache
def _apple_card() -> Gpu:
    cores, memory = torch.backends.mps.get_core_count(), torch.mps.recommended_max_memory()
    return Gpu((1, 0), cores, 1024, cores * _APPLE_CORE_BANDWIDTH, 8 << 20, memory, "apple")
