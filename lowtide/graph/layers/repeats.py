"""Finding a stretch of ops that repeats back to back, and the places where one layer ends and the next begins."""

from __future__ import annotations

import math
import operator
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from lowtide.graph.checks import writes_an_input
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_heavy
from lowtide.graph.ops import info

# With fewer layers than this, folding saves too little to be worth the fences between them.
FEWEST_LAYERS = 5
# A period is tried if one kind of matmul or write occurs in it at most this often.
_MOST_ALIKE = 24
# Each layer is entered as generated code of its own, so very short ones are taken several at a time.
_FEWEST_OPS = 16


class Colours:
    """Gives two ops the same number if they are the same call on tensors of the same types."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Op, int] = {}

    def of(self, op: Op) -> int:
        if (number := self._known.get(op)) is None:
            results = [value and type_of(value) for value in op.results]
            arguments = _frozen(op.args, op.operands), _frozen(tuple(op.kwargs.items()), op.operands)
            key = op.target, arguments, op.checkpointed, op.interpreted, op.origin.backward, *results
            number = self._known[op] = self._numbers.setdefault(key, len(self._numbers))
        return number


def type_of(value: Value) -> Hashable:
    return value.shape, value.stride, value.dtype, value.device


def _frozen(nest: Any, operands: tuple[Value, ...]) -> Hashable:
    kind = type(nest)
    if kind is Value:
        return Value, operands.index(nest)
    if isinstance(nest, (list, tuple)):
        return tuple([item if type(item) is int else _frozen(item, operands) for item in nest])
    # 1, 1.0 and True are equal but promote differently, and so are 0.0 and -0.0.
    return repr(nest) if kind in (float, bool, complex) else nest if isinstance(nest, Hashable) else id(nest)


class _Repeat(NamedTuple):
    start: int
    stop: int
    period: int


def layer_starts(graph: Graph, calls: Sequence[Op], colours: Colours, most_per_layer: float) -> list[int]:
    """The position in `calls` at which each layer starts, and then where the last one ends. Empty if nothing repeats.

    A plan always saves each layer's input. If those inputs together would be more than `most_per_layer` times what
    one layer saves, neighbouring layers are joined, so that a plan can save fewer of them.
    """
    if (repeat := _longest_repeat(graph, calls, colours)) is None:
        return []
    start, crossing = _narrowest_start(graph, calls, repeat)
    count = (repeat.stop - start) // repeat.period
    saved = _saved_bytes(graph, calls, start, repeat)
    ratio = count * crossing / saved if saved else 0
    joined = max(math.ceil(_FEWEST_OPS / repeat.period), round(math.sqrt(ratio)) if ratio > most_per_layer else 1)
    starts = list(range(start, repeat.stop + 1, joined * repeat.period))
    return starts if len(starts) >= FEWEST_LAYERS else []


def _longest_repeat(graph: Graph, calls: Sequence[Op], colours: Colours) -> _Repeat | None:
    """The repeat with the most forward matmuls, or failing that the most updates, or reads of a recurrence's rows."""
    matmuls = [is_heavy(op) and not op.origin.backward for op in calls]
    updates = [bool(op.writes) and writes_an_input(graph, op) for op in calls]
    rows = {
        value for op in graph.ops if op.name in ("select", "unbind") and not op.origin.backward for value in op.values
    }
    steps = [not op.origin.backward and not rows.isdisjoint(op.operands) for op in calls]
    for marks in (matmuls, updates, steps):
        marked = [index for index, mark in enumerate(marks) if mark]
        if len(marked) >= FEWEST_LAYERS:
            # The first and last layers have ops on both sides of their marks.
            margin = (marked[-1] - marked[0]) // (FEWEST_LAYERS - 1)
            first = max(0, marked[0] - margin)
            numbers = list(map(colours.of, calls[first : marked[-1] + margin + 1]))
            if found := _best_repeat(numbers, marks[first : first + len(numbers)]):
                return _Repeat(first + found.start, first + found.stop, found.period)
    return None


def _best_repeat(numbers: list[int], marks: list[bool]) -> _Repeat | None:
    places: dict[int, list[int]] = defaultdict(list)
    for index in (index for index, mark in enumerate(marks) if mark):
        places[numbers[index]].append(index)
    periods = {
        later - alike[len(alike) // 2]
        for alike in places.values()
        for later in alike[len(alike) // 2 + 1 :][: min(_MOST_ALIKE, len(alike) // FEWEST_LAYERS)]
    }
    marks_before = [0, *accumulate(marks)]
    best, most = None, 0
    for period in sorted(periods):
        same_as_next = bytes(map(operator.eq, numbers, numbers[period:]))
        for run in re.finditer(b"(?<!\1)\1{%d,}" % ((FEWEST_LAYERS - 2) * period), same_as_next):
            if (covered := marks_before[run.end() + period] - marks_before[run.start()]) > most:
                best, most = _Repeat(run.start(), run.end() + period, period), covered
    return best


def _narrowest_start(graph: Graph, calls: Sequence[Op], repeat: _Repeat) -> tuple[int, int]:
    """The position in the first period where the fewest bytes pass from earlier ops to later ones, and those bytes.

    On a tie it is the one after the largest matmul. Backward need not repeat a layer's last, and starts there.
    """
    start, _, period = repeat
    window = calls[start : start + 3 * period]  # the middle period has both its neighbours
    made = {value: index for index, op in enumerate(window) for value in op.values}
    last_read = {graph.base(value): index for index, op in enumerate(window) for value in op.operands}
    changes = [0] * (len(window) + 1)
    for value in made.keys() & last_read.keys():
        changes[made[value] + 1] += graph.nbytes(value)
        changes[last_read[value] + 1] -= graph.nbytes(value)
    crossing = list(accumulate(changes))[period : 2 * period]
    work = [flops(op, graph.sizes) if (flops := info(op).flops) else 0 for op in window]
    before = list(accumulate(work, lambda earlier, own: own or earlier, initial=0.0))[period : 2 * period]
    best = min(range(period), key=lambda index: (crossing[index], -before[index]))
    return start + best, crossing[best]


def _saved_bytes(graph: Graph, calls: Sequence[Op], start: int, repeat: _Repeat) -> int:
    """What one period makes for the backward that follows all of them."""
    saved = 0
    for value in (value for op in calls[start : start + repeat.period] for value in op.values):
        readers, end = list(graph.users[value]), graph.position[calls[repeat.stop - 1]]
        for reader in readers:
            readers += (user for view in reader.values for user in graph.users[view]) if reader.is_view else ()
        if any(op.origin.backward and graph.position[op] > end for op in readers):
            saved += graph.nbytes(value)
    return saved
