"""Estimates a step's time on the stand-in, from the kernels that it launches and the time that the host takes.

    print(estimate(step))

Each stream is a lane. A launch starts once the host has made it, its engine is free, and all that the step's events put
before it has ended. So a transfer that overlaps no work shows as time, and so does a host that cannot keep up.
"""

from __future__ import annotations

import os
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tools.dry_gpu import state
from tools.dry_gpu.launches import HOST, Call, Launch, Watcher
from tools.dry_gpu.work import CARDS, KERNELS, Work, work_of

# What a real driver adds to each launch. The stand-in's returns at once.
_DRIVER_SECONDS = 3e-6
_TIMED_STEPS = 3


class Reading(NamedTuple):
    """`seconds` is the whole step, from an idle card. `host` and `device` are how long each of them is busy."""

    seconds: float
    host: float
    device: float
    launches: int
    linked: int  # bytes to the host and from it

    def __str__(self) -> str:
        busy = f"host {1e3 * self.host:.1f} ms, device {1e3 * self.device:.1f} ms"
        return f"{1e3 * self.seconds:.1f} ms: {busy}, {self.launches:,} launches, {self.linked >> 20:,} MiB linked"


class Clock(Watcher):
    """Notes the launches within its block. `card` is a key of `CARDS`, by default the stand-in's own."""

    def __init__(self, card: str | None = None) -> None:
        super().__init__()
        self._card = CARDS[card or os.environ[state.CARD]]
        self.launches: list[tuple[Launch, Work]] = []

    def launched(self, launch: Launch, call: Call) -> None:
        if launch.stream != HOST:
            self.launches.append((launch, work_of(launch.name, call, self._card)))

    def read(self, launch_seconds: float) -> Reading:
        """The time of what was noted, if the host takes `launch_seconds` for each launch."""
        ends: dict[int, float] = defaultdict(float)  # by tick
        by_stream: dict[int, list[int]] = defaultdict(list)
        free: dict[str, float] = defaultdict(float)  # by engine
        now = 0.0

        def end_of(ticks: Mapping[int, int]) -> float:
            return max((ends[_latest(by_stream[stream], tick)] for stream, tick in ticks.items()), default=0.0)

        for launch, work in self.launches:
            now = max(now, end_of(launch.awaited)) + launch_seconds
            start = max(now, end_of(launch.seen), free[work.engine])
            ends[launch.tick] = free[work.engine] = start + work.seconds
            by_stream[launch.stream].append(launch.tick)
        device = sum(work.seconds for _, work in self.launches if work.engine == KERNELS)
        count, linked = len(self.launches), sum(work.linked for _, work in self.launches)
        return Reading(max([now, *free.values()]), count * launch_seconds, device, count, linked)


def _latest(ticks: list[int], limit: int) -> int:
    """The last of a stream's launches up to `limit`, or 0."""
    count = bisect_right(ticks, limit)
    return ticks[count - 1] if count else 0


def estimate(step: Callable[[], object], *, card: str | None = None, launch_seconds: float | None = None) -> Reading:
    """`step` must have compiled already. Without `launch_seconds`, its measured CPU time is spread evenly."""
    # The host is timed first, because the tracing of events slows it a little and cannot be switched off again.
    host = min(_cpu_seconds(step) for _ in range(_TIMED_STEPS)) if launch_seconds is None else 0.0
    with Clock(card) as clock:
        step()
    if launch_seconds is None:
        launch_seconds = _DRIVER_SECONDS + host / max(1, len(clock.launches))
    return clock.read(launch_seconds)


def _cpu_seconds(step: Callable[[], object]) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start
