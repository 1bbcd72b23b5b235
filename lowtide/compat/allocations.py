"""The CPU allocator keeps no statistics; it only reports to the profiler, whose raw events are not public."""

from __future__ import annotations

import os
from collections.abc import Callable

from torch.autograd import DeviceType, profiler

_MARKER = "lowtide::measured"


def cpu_allocations(run: Callable[[], object], prelude: Callable[[], object]) -> list[int]:
    """The sizes that `run` allocates (positive) and frees (negative), in order.

    The allocator reports a free only if it saw the block allocated, in `run` or in `prelude`.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it writes to stderr at every start and stop
    with profiler.profile(profile_memory=True, use_kineto=True) as session:
        prelude()
        with profiler.record_function(_MARKER):
            run()
    assert session.kineto_results is not None
    sizes: list[int] = []
    for event in sorted(session.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == _MARKER:
            sizes.clear()
        elif event.name() == "[memory]" and event.device_type() == DeviceType.CPU:
            sizes.append(event.nbytes())
    return sizes
