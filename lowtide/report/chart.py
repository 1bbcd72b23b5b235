"""Charts in SVG: live memory over a step, and the frontier."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

from lowtide.report.alternatives import Point
from lowtide.report.step import KINDS, Moment
from lowtide.units import size_text

# After Okabe and Ito, whose colours stay apart for colour-blind readers.
COLOURS = dict(zip(KINDS, ("#5b6770", "#a3adb5", "#009e73", "#e69f00", "#0072b2", "#8ecdf0", "#cc79a7"), strict=True))

_LEFT, _TOP, _WIDTH, _HEIGHT, _BOTTOM = 64, 22, 440, 210, 24


def chart(title: str, moments: Sequence[Moment], most_bytes: int, most_seconds: float, budget: int | None) -> str:
    """`most_bytes` and `most_seconds` end the axes, so that two charts can share them."""
    y = partial(_height, most_bytes)
    columns = _columns(moments, most_seconds)
    right, shapes = _LEFT + _WIDTH, list(_grid(most_bytes))
    for depth, kind in reversed(list(enumerate(KINDS, 1))):
        tops = [y(sum(moment.live[:depth])) for moment in columns]
        outline = "".join(f"H{_LEFT + x}V{top}" for x, top in enumerate(tops) if not x or top != tops[x - 1])
        path = f"M{_LEFT} {y(0)}{outline}H{_LEFT + len(columns)}V{y(0)}Z"
        shapes.append(f'<path fill="{COLOURS[kind]}" d="{path}"><title>{kind}</title></path>')
    if budget is not None and budget <= most_bytes:
        shapes.append(f'<path class="budget" d="M{_LEFT} {y(budget)}H{right}"/>')
        shapes.append(_label(right, y(budget) - 5, "end", "budget"))
    at, peak = max(enumerate(moment.total for moment in columns), key=lambda pair: pair[1])
    shapes.append(f'<circle cx="{_LEFT + at}" cy="{y(peak)}" r="3" fill="currentColor"/>')
    shapes.append(_label(min(max(_LEFT + at, _LEFT + 34), right - 80), y(peak) - 8, "middle", size_text(peak)))
    shapes.append(_label(_LEFT + _WIDTH / 2, y(0) + 18, "middle", "predicted time →"))
    return _figure(title, f"Live memory {title}", shapes)


def frontier_chart(points: Sequence[Point]) -> str:
    """Each plan's peak over its time. The chosen one is filled."""
    most, times = max(point.peak for point in points), [point.slowdown for point in points]
    shapes, scale = list(_grid(most)), (_WIDTH - 60) / max(0.01, max(times) - min(times))
    places = [(round(_LEFT + 20 + scale * (x.slowdown - min(times)), 1), _height(most, x.peak)) for x in points]
    line = " ".join(f"{x},{y}" for x, y in places)
    shapes.append(f'<polyline points="{line}" fill="none" stroke="{COLOURS["activations"]}"/>')
    for point, (x, y) in zip(points, places, strict=True):
        fill, name = "currentColor" if point.is_chosen else "none", f"{size_text(point.peak)}, {point.slowdown:.2f}x"
        shapes.append(
            f'<circle cx="{x}" cy="{y}" r="4" fill="{fill}" stroke="currentColor"><title>{name}</title></circle>'
        )
        shapes += [_label(x + 8, y - 8, "start", f"chosen: {name}")] if point.is_chosen else []
    axis = f"predicted time, from {min(times):.2f}x to {max(times):.2f}x →"
    return _figure(
        "other budgets",
        "Peak against time",
        [*shapes, _label(_LEFT + _WIDTH / 2, _height(most, 0) + 18, "middle", axis)],
    )


def _figure(title: str, label: str, shapes: Sequence[str]) -> str:
    box = f"0 0 {_LEFT + _WIDTH + 4} {_TOP + _HEIGHT + _BOTTOM}"
    svg = f'<svg viewBox="{box}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{title}</figcaption>{svg}</figure>"


def _height(most_bytes: int, nbytes: float) -> float:
    return round(_TOP + _HEIGHT * (1 - nbytes / max(1, most_bytes)), 1)


def _grid(most_bytes: int) -> Iterator[str]:
    for tick in _ticks(most_bytes):
        y = _height(most_bytes, tick)
        yield f'<path class="grid" d="M{_LEFT} {y}H{_LEFT + _WIDTH}"/>'
        yield _label(_LEFT - 6, y + 4, "end", size_text(tick).replace(".00", "").replace(".0 ", " "))


def _columns(moments: Sequence[Moment], most_seconds: float) -> list[Moment]:
    """The highest moment in each pixel's time, so that no peak is lost however brief it is."""
    scale = (_WIDTH - 1) / most_seconds if most_seconds else 0
    ends = [int(end * scale) for end in accumulate(moment.seconds for moment in moments)]
    columns: dict[int, Moment] = {}
    for moment, start, end in zip(moments, [0, *ends], ends, strict=False):
        for x in range(start, end + 1):
            if x not in columns or moment.total > columns[x].total:
                columns[x] = moment
    return list(columns.values())


def _ticks(most: int) -> Iterator[int]:
    yield from range(0, most + 1, 1 << max(0, most.bit_length() - 3))


def _label(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{text}</text>'
