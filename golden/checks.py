"""What makes a golden case fail."""

from __future__ import annotations

from collections.abc import Iterator

from golden.case import Case
from golden.observe import Observation
from golden.records import Record, current_platform
from lowtide.measure.meter import MIB

PEAK_TOLERANCE = 0.02
PREDICTION_TOLERANCE = {"aten": 0.02, "inductor": 0.10}
# Another torch decomposes and fuses differently, and another CPU's 16-bit kernels use other scratch memory.
OTHER_PLATFORM_TOLERANCE = 0.25
# Differences this small come from a few scalars, and are ignored.
NEGLIGIBLE_BYTES = 16 << 10


def failures(case: Case, seen: Observation, record: Record | None) -> list[str]:
    if record is None:
        return [*faults(case, seen), f"nothing is recorded: run `python tools/record.py {case.name}`"]
    same_platform = record["platform"] == current_platform(case)
    return [*faults(case, seen, same_platform), *changes(seen, record, same_platform)]


def faults(case: Case, seen: Observation, same_platform: bool = True) -> Iterator[str]:
    """The failures that do not depend on the record. Recording the case again cannot make these pass."""
    yield from (f"not the same as eager: {mismatch}" for mismatch in seen.mismatches)
    tolerance = PREDICTION_TOLERANCE[seen.executor]
    if (case.low_precision and not same_platform) or (case.convolves and seen.peak < seen.predicted):
        tolerance = OTHER_PLATFORM_TOLERANCE
    # With ignored labels the shards shrink, which no plan can know. The record still holds the peak in place.
    error = seen.peak - seen.predicted
    if case.is_predicted and (error if "skip_rows" in seen.fired else abs(error)) > _allowance(seen.peak, tolerance):
        yield f"predicted {_size(seen.predicted)} but measured {_size(seen.peak)}: over {tolerance:.0%} apart"
    if case.at_most is not None and seen.peak > case.at_most * seen.eager_peak:
        yield f"the peak, {_size(seen.peak)}, is over {case.at_most:.0%} of eager's {_size(seen.eager_peak)}"


def changes(seen: Observation, record: Record, same_platform: bool) -> Iterator[str]:
    """How the run departs from the record. On another platform, only a lost rule or a clear rise counts."""
    recorded = record[seen.executor]
    if lost := set(recorded["fired"]) - set(seen.fired):
        yield f"stopped firing: {', '.join(sorted(lost))}"
    if same_platform and (gained := set(seen.fired) - set(recorded["fired"])):
        yield f"started firing: {', '.join(sorted(gained))}"
    if same_platform and seen.refused != recorded["refused"]:
        yield f"the refusals changed from {recorded['refused']} to {seen.refused}"
    rise = seen.peak - recorded["peak"]
    moved, tolerance = (abs(rise), PEAK_TOLERANCE) if same_platform else (rise, OTHER_PLATFORM_TOLERANCE)
    if moved > _allowance(recorded["peak"], tolerance):
        yield f"the peak moved from {_size(recorded['peak'])} to {_size(seen.peak)}"


def _allowance(size: int, tolerance: float) -> float:
    return max(tolerance * size, NEGLIGIBLE_BYTES)


def _size(size: int) -> str:
    return f"{size / MIB:.2f} MiB"
