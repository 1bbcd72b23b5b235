"""A step's peak memory as torch's allocator counts it, and its wall time."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable

import torch

from lowtide.compat.allocations import cpu_allocations

MIB = 1 << 20

Step = Callable[[], object]


def working_bytes(step: Step, device: torch.device | str = "cpu", *, settle: int = 1) -> int:
    """The peak of live bytes during `step`, above those live at its start. Compile the step beforehand.

    The step runs `settle` times before the run that counts. On a CPU the figure is too high by whatever that run frees
    of allocations from before those, such as old gradients.
    """
    device = _supported(device)

    def prelude() -> None:
        for _ in range(settle):
            step()
        gc.collect()  # so that a collection in mid-step has no older garbage to subtract

    if device.type == "cuda":
        prelude()
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - start
    live = peak = 0
    for size in cpu_allocations(step, prelude):
        live += size
        peak = max(peak, live)
    return peak


def seconds(step: Step, device: torch.device | str = "cpu") -> float:
    """The wall time of one run, the device's queued work included."""
    device = _supported(device)
    _wait_for(device)
    start = time.perf_counter()
    step()
    _wait_for(device)
    return time.perf_counter() - start


def median_seconds(step: Step, device: torch.device | str = "cpu", *, runs: int = 7) -> float:
    if runs < 1:
        raise ValueError(f"runs must be at least 1, not {runs}")
    return statistics.median(seconds(step, device) for _ in range(runs))


def _supported(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"cannot measure on {device.type!r}; the devices are 'cpu' and 'cuda'")
    return device


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
