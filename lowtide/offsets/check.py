"""The check that runs on every plan. It imports nothing from the planners, so it cannot share their mistakes."""

from bisect import bisect_left
from collections.abc import Sequence


class PlacementError(ValueError):
    """Offsets that are unsafe to use."""


def check_offsets(
    buffers: Sequence[tuple[int, int, int]], offsets: Sequence[int], size: int, alignment: int = 1
) -> None:
    """Raise `PlacementError` unless all buffers are aligned, within `size` and apart whenever live together."""
    if len(offsets) != len(buffers):
        raise PlacementError(f"{len(offsets)} offsets for {len(buffers)} buffers")

    events = []
    for index, ((lower, upper, length), offset) in enumerate(zip(buffers, offsets, strict=True)):
        if offset % alignment:
            raise PlacementError(f"buffer {index} is misaligned: offset {offset} is not a multiple of {alignment}")
        if offset < 0 or offset + length > size:
            raise PlacementError(f"buffer {index} at [{offset}, {offset + length}) lies outside the {size} bytes")
        if length > 0 and lower < upper:
            extent = (offset, offset + length, index)
            events += [(lower, True, extent), (upper, False, extent)]

    live: list[tuple[int, int, int]] = []  # Sorted and disjoint, so only a newcomer's two neighbours can clash.
    for time, is_birth, extent in sorted(events):  # At equal times deaths come first: lifetimes may touch.
        position = bisect_left(live, extent)
        if not is_birth:
            del live[position]
            continue
        start, end, index = extent
        for other_start, other_end, other in live[max(position - 1, 0) : position + 1]:
            if start < other_end and other_start < end:
                raise PlacementError(
                    f"buffers {other} and {index} overlap at time {time}: "
                    f"bytes [{other_start}, {other_end}) and [{start}, {end})"
                )
        live.insert(position, extent)
