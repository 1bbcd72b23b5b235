"""Writing a folded graph out again, with its body once for each layer."""

from __future__ import annotations

from collections.abc import Iterator

from lowtide.graph.intrinsics import Turn, fence, is_fence
from lowtide.graph.ir import Graph, Op, Stack, Value, substitute
from lowtide.graph.layers.ports import Collect, Enter, Leave, Pick
from lowtide.graph.layers.runs import Run, runs_of


def unfolded(graph: Graph) -> Graph:
    """The fences around a layer's forward and backward are repeated too, so equal layers have equal segments."""
    return _Unfolder(graph).unfolded() if graph.stacks else graph


class _Names:
    """What one layer calls the graph's values. Without a `stack`, what the ops outside every body call them."""

    def __init__(self, stack: Stack | None = None, number: int = 0) -> None:
        self.stack, self.number = stack, number
        self.of: dict[Value, Value] = {}


class _Unfolder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.runs = graph, runs_of(graph)
        self.ops: list[Op] = []
        self.outside = _Names()
        self.outside.of.update(zip(graph.inputs, graph.inputs, strict=True))
        self.layers = {stack: [_Names(stack, number) for number in range(stack.count)] for stack in graph.stacks}
        self.body_views = {value for op in self.runs.stack_of if op.is_view for value in op.values}
        for stack, layers in self.layers.items():
            for value in stack.counterparts.keys() & self.outside.of.keys():
                for names, counterpart in zip(layers, stack.counterparts[value], strict=True):
                    names.of[value] = counterpart

    def unfolded(self) -> Graph:
        for step in self.runs.steps:
            if isinstance(step, Run):
                self._repeat(step)
            else:
                self._emit(step, self.outside)
        outputs = list(self.graph.outputs)
        own = {positions[0]: (stack, positions) for stack in self.graph.stacks for positions in stack.outputs}
        for position, value in enumerate(self.graph.outputs):
            if position in own:
                stack, positions = own[position]
                for at, names in zip(positions, self.layers[stack], strict=True):
                    outputs[at] = self._name(value, names)
            elif isinstance(value, Value):
                outputs[position] = self._name(value, self.outside)
        return self.graph.but(ops=self.ops, outputs=outputs, stacks=())

    def _repeat(self, run: Run) -> None:
        carried: list[Value] | None = None
        for names in self.layers[run.stack][:: -1 if run.descending else 1]:
            for op in run.calls:
                if isinstance(op.target, Enter):
                    incoming = self._all(op, self.outside) if carried is None else carried
                    names.of.update(zip(op.values, incoming, strict=True))
                elif isinstance(op.target, Leave):
                    carried = list(self._all(op, names))
                    self.outside.of.update(zip(op.values, carried, strict=True))
                elif isinstance(op.target, Pick):
                    names.of[op.result] = self._name(op.args[names.number], self.outside)
                elif isinstance(op.target, Collect):
                    if result := op.results[names.number]:
                        self.outside.of[result] = self._name(op.args[0], names)
                elif is_fence(op):
                    self._fence()
                else:
                    self._emit(op, names)
        self.ops += [op for op in run.calls if isinstance(op.target, Turn)]

    def _all(self, port: Op, names: _Names) -> Iterator[Value]:
        return (self._name(value, names) for value in port.args)

    def _fence(self) -> None:
        if self.ops and not is_fence(self.ops[-1]):
            self.ops.append(fence())

    def _name(self, value: Value, names: _Names) -> Value:
        """Takes a view when it is first asked for."""
        if value not in names.of:
            if names.stack and value not in self.body_views:
                return self._name(value, self.outside)
            self._emit(self.graph.producer[value], names)
        return names.of[value]

    def _emit(self, op: Op, names: _Names) -> None:
        renamed = {value: self._name(value, names) for value in op.operands}
        if names.stack is None:
            names.of.update(zip(op.values, op.values, strict=True))
            self.ops.append(op.reading({old: new for old, new in renamed.items() if old is not new}))
            return
        counterparts, origin = names.stack.counterparts, op.origin
        for value in op.values:
            # A layer's values get their old names back, so that a report points at the right module. Its views get
            # new ones, since other layers and the ops outside may take the same view.
            old = counterparts[value][names.number] if value in counterparts else None
            names.of[value] = old if old and not op.is_view else (old or value).like()
            origin = names.of[value].origin if value.origin == op.origin else origin
        args, kwargs = substitute(op.args, renamed), op.kwargs and substitute(op.kwargs, renamed)
        results = tuple([value and names.of[value] for value in op.results])
        self.ops.append(Op(op.target, args, kwargs, results, op.unpacks, origin, op.checkpointed, op.interpreted))
