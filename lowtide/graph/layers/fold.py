"""Replacing a graph's equal layers by one body that stands for all of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby

from lowtide.graph.checks import writes_an_input
from lowtide.graph.intrinsics import fence
from lowtide.graph.ir import Graph, Op, Stack, Value
from lowtide.graph.kinds import is_heavy, is_slice
from lowtide.graph.layers.members import members_of
from lowtide.graph.layers.ports import Collect, Enter, Leave, Pick
from lowtide.graph.layers.repeats import FEWEST_LAYERS, Colours, layer_starts, type_of
from lowtide.graph.layers.runs import EntangledError, runs_of
from lowtide.graph.order import CycleError, ordered
from lowtide.graph.views import views_for

_FEWEST_FOLDED = FEWEST_LAYERS - 2


def folded(graph: Graph, most_per_layer: float) -> Graph:
    """The graph with each stack of equal layers folded, or the same object if it has none.

    `layer_starts` explains `most_per_layer`.
    """
    colours = Colours()
    while True:
        inside = runs_of(graph).stack_of
        calls = [op for op in graph.ops if not op.is_view and op not in inside]
        starts = layer_starts(graph, calls, colours, most_per_layer)
        # The last layer stays as it is: a plan gains nothing by recomputing it, and may treat it unlike the others.
        members = members_of(graph, calls, starts)[:-1] if starts else []
        layers = [_Layer(graph, ops, colours) for ops in members]
        equal = max((list(run) for _, run in groupby(layers, key=lambda layer: layer.structure)), key=len, default=[])
        if len(equal) < _FEWEST_FOLDED:
            return graph
        try:
            shorter = _Folder(graph, equal, colours).folded()
            runs_of(shorter)
        except (EntangledError, CycleError):
            return graph
        graph = shorter


class _Layer:
    """`ops` include the views that its calls read. `given` are the values that it reads and does not make."""

    def __init__(self, graph: Graph, calls: Sequence[Op], colours: Colours) -> None:
        self.calls = calls
        self.ops: list[Op] = []
        self.given: list[Value] = []
        self.made: list[Value] = []
        numbers: dict[Value, int] = {}
        structure: list[Hashable] = []

        def add(op: Op) -> None:
            for value in op.operands:
                if value in numbers:
                    continue
                maker = graph.producer.get(value)
                # Layers may differ in which slice of a tensor they read, so a slice is given to them.
                if maker and maker.is_view and (graph.base(value) in own or not is_slice(maker)):
                    add(maker)
                else:
                    self.given.append(value)
                    numbers[value] = -len(self.given)
                    structure.append(type_of(value))
            structure.append((colours.of(op), *[numbers[value] for value in op.operands]))
            for value in op.values:
                numbers[value] = len(self.made)
                self.made.append(value)
            self.ops.append(op)

        own = {value for op in calls for value in op.values}
        for op in calls:
            add(op)
        self.structure = structure


class _Folder:
    def __init__(self, graph: Graph, layers: Sequence[_Layer], colours: Colours) -> None:
        self.graph, self.layers, self.colours = graph, layers, colours
        self.stack = Stack(len(layers))
        inside = {op for layer in layers for op in layer.calls}
        self.outer = [op for op in graph.ops if not op.is_view and op not in inside]
        self.read_outside = {graph.root(value) for op in self.outer for value in op.operands}
        # For each value that a layer's call makes: that layer, and the position among what it makes.
        self.place = {
            value: (number, index)
            for number, layer in enumerate(layers)
            for index, value in enumerate(layer.made)
            if value is graph.base(value)
        }
        self.renamed: dict[Value, Value] = {}  # from the first layer's values to the body's
        self.phases = _phases(graph, layers[0].calls, layers[-1].calls)
        self.phase_of = {value: phase for phase in self.phases for op in phase.calls for value in op.values}
        self.picks: dict[Value, Op] = {}
        self.collects: dict[Value, list[Op]] = defaultdict(list)
        self.outputs = list(graph.outputs)

    def folded(self) -> Graph:
        graph, first = self.graph, self.layers[0]
        for given in zip(*(layer.given for layer in self.layers), strict=True):
            self._connect(given)
        counterparts = dict(zip(first.made, zip(*(layer.made for layer in self.layers), strict=True), strict=True))
        self.stack.counterparts.update({self._in_body(value): each for value, each in counterparts.items()})
        self._export()
        body = {op: self._renamed(op) for op in first.ops}
        placed = [(graph.position[op], [op]) for op in self.outer]
        placed += [(phase.start, list(self._stretch(phase, body))) for phase in self.phases]
        calls = [op for _, ops in sorted(placed, key=lambda pair: pair[0]) for op in ops]
        views = [op for op in (*body.values(), *(x for ops in self.collects.values() for x in ops)) if op.is_view]
        views = [*graph.ops, *views]
        shorter = graph.but(ops=calls, outputs=self.outputs, stacks=(*graph.stacks, self.stack))
        return ordered(_with_views(shorter, {value: op for op in views if op.is_view for value in op.values}))

    def _connect(self, given: tuple[Value, ...]) -> None:
        """Decide how the body gets a value that is `given[i]` for layer i."""
        graph, first = self.graph, given[0]
        sources = [self.place.get(graph.base(value)) for value in given]
        is_written = any(graph.root(value) in graph.written for value in given)
        is_accumulator = is_written and all(
            value in graph.inputs and _is_only_added_to(graph, value) for value in given
        )
        if any(sources):
            self._carry(given, sources)
        elif len(set(given)) == 1 and not is_accumulator:
            self.stack.shared.add(graph.base(first))
        elif self._are_private_inputs(given):
            self.stack.counterparts[first] = given
        elif is_written and not is_accumulator and any(graph.root(value) not in graph.producer for value in given):
            raise EntangledError("an input that a layer reads is also written, and used outside it")
        else:
            self.picks[first] = Op(Pick(self.stack), given, {}, (self._in_body(first),), origin=first.origin)

    def _are_private_inputs(self, given: tuple[Value, ...]) -> bool:
        are_inputs = not any(value in self.graph.producer for value in given)
        return are_inputs and len(set(given)) == len(given) and self.read_outside.isdisjoint(given)

    def _carry(self, given: tuple[Value, ...], sources: list[tuple[int, int] | None]) -> None:
        """Each layer reads what its neighbour made, as along a residual stream."""
        if self.graph.root(given[1]) not in self.graph.producer:  # past a port, a write to it would look dead
            raise EntangledError("the layers write to one input in turn")
        descending = sources[0] is not None
        order = list(range(len(given)))[:: -1 if descending else 1]
        index = (sources[order[1]] or (0, 0))[1]
        phase = self.phase_of.get(self.layers[0].made[index])
        is_chain = [sources[number] for number in order] == [None, *((number, index) for number in order[:-1])]
        if not is_chain or phase is None or phase.descending != descending or given[order[1]] not in self.place:
            raise EntangledError("a layer reads from another that is not its neighbour")
        # The first layer's own input gets a second name, since that layer may also make the value that it hands on.
        received = self.renamed[given[0]] = given[0].like()
        self.stack.counterparts[received] = given
        phase.carries.append(
            (given[order[0]], received, self.layers[0].made[index], self.layers[order[-1]].made[index])
        )

    def _export(self) -> None:
        """Connect the layers' values that the graph returns, or that ops outside read."""
        graph = self.graph
        handed_on = {last for phase in self.phases for *_, last in phase.carries}
        uses: list[tuple[Value, int | None]] = [(value, None) for op in self.outer for value in op.operands]
        uses += [(value, at) for at, value in enumerate(graph.outputs) if isinstance(value, Value)]
        alike: dict[Hashable, dict[int, list[tuple[Value, int | None]]]] = defaultdict(lambda: defaultdict(list))
        for value, position in uses:
            if (base := graph.base(value)) in self.place and base not in handed_on:
                number, index = self.place[base]
                path = tuple((self.colours.of(op), op.results.index(x)) for op, x in _path(graph, value))
                alike[index, path][number].append((value, position))
        for by_layer in alike.values():
            source, views = self._viewed_in_body(next(iter(by_layer.values()))[0][0])
            every = [by_layer.get(number, []) for number in range(self.stack.count)]
            maker = self.layers[0].made[self.place[graph.base(next(filter(None, every))[0][0])][1]]
            self.collects[maker] += views
            if all(len(each) == 1 and each[0][1] is not None for each in every):
                positions = tuple(position for ((_, position),) in every if position is not None)
                self.stack.outputs.append(positions)
                for position in positions:
                    self.outputs[position] = source if position == positions[0] else None
                continue
            values = [list(dict.fromkeys(value for value, _ in each)) for each in every]
            for turn in range(max(map(len, values))):
                results = tuple(each[turn] if turn < len(each) else None for each in values)
                self.collects[maker].append(Op(Collect(self.stack), (source,), {}, results, True, source.origin))

    def _viewed_in_body(self, value: Value) -> tuple[Value, list[Op]]:
        """The body's form of `value`, which is a layer's value or a view of one, and the views that make it."""
        base = self.graph.base(value)
        renamed = {base: self._in_body(self.layers[0].made[self.place[base][1]])}
        views = [view.copied(renamed) for view in views_for(self.graph, (value,), {base})]
        return renamed[value], views

    def _in_body(self, value: Value) -> Value:
        if value not in self.renamed:
            self.renamed[value] = value.like()
        return self.renamed[value]

    def _renamed(self, op: Op) -> Op:
        return op.reading(self.renamed).but(results=tuple(value and self.renamed[value] for value in op.results))

    def _stretch(self, phase: _Phase, body: dict[Op, Op]) -> Iterator[Op]:
        graph = self.graph
        is_whole_pass = any(map(is_heavy, phase.calls)) and not any(writes_an_input(graph, op) for op in phase.calls)
        has_ports = phase.carries or is_whole_pass or any(op.is_ordered for op in phase.calls)
        incoming, received, sent, outgoing = zip(*phase.carries, strict=True) if phase.carries else ((),) * 4
        if has_ports:
            yield from (fence(), Op(Enter(self.stack, phase.descending), incoming, {}, received, True))
        for op in phase.calls:
            for value in op.operands if self.picks else ():
                given = [value, *(view.args[0] for view, _ in _path(graph, value))]
                yield from (self.picks.pop(each) for each in given if each in self.picks)
            yield body[op]
            yield from (each for value in op.values for each in self.collects.get(value, ()) if not each.is_view)
        if has_ports:
            yield from (Op(Leave(self.stack), tuple(map(self._in_body, sent)), {}, outgoing, True), fence())


def _is_only_added_to(graph: Graph, value: Value) -> bool:
    """The order of such writes does not matter, so the passes need not see that layers or towers share the tensor."""

    def adds(op: Op) -> bool:
        if op.is_view or isinstance(op.target, Pick):
            return _is_only_added_to(graph, op.result)
        return op.name == "add_" and op.args[1] is not value and not graph.users[op.result]

    return all(map(adds, graph.users[value]))


def _path(graph: Graph, value: Value) -> Iterator[tuple[Op, Value]]:
    """The views that lead to `value`, the last first, each with the result that is on the way."""
    while (op := graph.producer.get(value)) and op.is_view:
        yield op, value
        value = op.args[0]


class _Phase:
    """Calls of the first layer that every layer runs before any layer goes on, such as its forward."""

    def __init__(self, start: int, descending: bool) -> None:
        self.start, self.descending = start, descending
        self.calls: list[Op] = []
        # What the first layer to run gets, the body's name for it, what the first layer makes, and what the last does.
        self.carries: list[tuple[Value, Value, Value, Value]] = []


def _phases(graph: Graph, first: Sequence[Op], last: Sequence[Op]) -> list[_Phase]:
    phases: list[_Phase] = []
    end = -1
    for op, twin in zip(first, last, strict=True):
        early, late = sorted((graph.position[op], graph.position[twin]))
        if early > end:
            phases.append(_Phase(early, descending=graph.position[twin] == early))
        phases[-1].calls.append(op)
        end = max(end, late)
    return phases


def _with_views(graph: Graph, views: dict[Value, Op]) -> Graph:
    """`graph` has no views. Each is taken from `views` and put before its first reader."""
    defined = {*graph.inputs, *graph.producer}
    ops: list[Op] = []

    def define(values: Sequence[Value]) -> None:
        for value in values:
            if value not in defined:
                view = views[value]
                define(view.operands)
                # A port may already give some of a split's results.
                ops.append(view.but(results=tuple(each.like() if each in defined else each for each in view.values)))
                defined.update(view.values)

    for op in graph.ops:
        define(op.operands)
        ops.append(op)
    define(graph.returned)
    return graph.but(ops=ops)
