"""Straight-line Python for a sequence of calls, which drops each value after its last use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowtide.compat.bindings import quickest
from lowtide.graph.ir import Op, Value, leaves
from lowtide.graph.kinds import RESHAPES
from lowtide.graph.sizes import Sizes, evaluate, is_symbolic

# A compiled graph. It empties the list of inputs, so that it can free each one after its last use.
Runnable = Callable[[list[Any], Sizes], Sequence[Any]]


@dataclass(frozen=True)
class Step:
    """A call of a `Runnable`. Operands that are last read here are handed over, so that it can free them early.

    One that `pauses` is a generator, and so is the code that calls it.
    """

    run: Callable[[list[Any], Sizes], Any]
    operands: tuple[Value, ...]
    values: tuple[Value, ...]
    pauses: bool = False


class Code:
    """`key` is equal for two codes that do the same thing, whatever their values are called."""

    def __init__(self, inputs: Sequence[Value], steps: Sequence[Op | Step], outputs: Sequence[Any]) -> None:
        self._names: dict[Value, str] = {}
        self._constants: list[Any] = []
        self._callees: dict[str, Any] = {}  # what is called in place of a constant
        self._expressions: dict[Any, str] = {}
        dying = _last_uses(inputs, steps, outputs)
        body = [f"{self._targets(inputs)} = inputs", "inputs.clear()", *self._delete(dying[-1])]
        ends = []
        for index, step in enumerate(steps):
            body += self._run(step, dying[index]) if isinstance(step, Step) else self._call(step, dying[index])
            ends.append(len(body))
        body.append(f"return {self._spell(list(outputs))}")
        sizes = [f"{name} = evaluate({self._constant(size)}, sizes)" for size, name in self._expressions.items()]
        self.source = "\n    ".join(["def run(inputs, sizes):", *sizes, *body])
        self.last_lines = [1 + len(sizes) + end for end in ends]  # of each step

    @property
    def key(self) -> tuple[Any, ...]:
        return self.source, *self._constants

    def compile(self, evaluate: Callable[[Any, Any], Any] = evaluate) -> Runnable:
        namespace = {f"c{index}": constant for index, constant in enumerate(self._constants)}
        namespace |= self._callees | {"evaluate": evaluate}
        exec(compile(self.source, "<lowtide>", "exec"), namespace)
        return namespace.pop("run")  # leaving it in its own globals would make a reference cycle

    def _call(self, op: Op, dying: list[Value]) -> list[str]:
        # A rewrite may have changed the strides that made a view possible.
        target = torch.ops.aten.reshape.default if op.target in RESHAPES else op.target
        arguments = [*map(self._spell, op.args), *(f"{name}={self._spell(x)}" for name, x in op.kwargs.items())]
        callee = self._constant(target)
        self._callees[callee] = quickest(target, has_keywords=bool(op.kwargs))
        call = f"{callee}({', '.join(arguments)})"
        if op.values:
            call = f"{self._targets(op.results) if op.unpacks else self._name(op.result)} = {call}"
        return [call, *self._delete(dying), *(["del _"] if op.unpacks and op.values and None in op.results else [])]

    def _run(self, step: Step, dying: list[Value]) -> list[str]:
        return [
            f"box = {self._spell(list(step.operands))}",
            *self._delete([value for value in dying if value not in step.values]),
            f"{self._targets(step.values)} = {'yield from ' * step.pauses}{self._constant(step.run)}(box, sizes)",
            *self._delete([value for value in dying if value in step.values]),
        ]

    def _spell(self, nest: Any) -> str:
        if isinstance(nest, Value):
            return self._name(nest)
        if isinstance(nest, (list, tuple)):
            items = "".join(f"{self._spell(item)}, " for item in nest)
            return f"[{items}]" if isinstance(nest, list) else f"({items})"
        if isinstance(nest, dict):
            return "{" + ", ".join(f"{key!r}: {self._spell(item)}" for key, item in nest.items()) + "}"
        if is_symbolic(nest):
            return self._expressions.setdefault(nest, f"e{len(self._expressions)}")
        if type(nest) is float:
            return f"float('{nest!r}')" if nest - nest != 0 else repr(nest)
        return repr(nest) if nest is None or type(nest) in (bool, int, str) else self._constant(nest)

    def _name(self, value: Value) -> str:
        return self._names.setdefault(value, f"v{len(self._names)}")

    def _targets(self, values: Sequence[Value | None]) -> str:
        return "[" + ", ".join("_" if value is None else self._name(value) for value in values) + "]"

    def _constant(self, constant: Any) -> str:
        self._constants.append(constant)
        return f"c{len(self._constants) - 1}"

    def _delete(self, values: list[Value]) -> list[str]:
        return [f"del {', '.join(map(self._name, values))}"] if values else []


def _last_uses(inputs: Sequence[Value], steps: Sequence[Op | Step], outputs: Sequence[Any]) -> list[list[Value]]:
    """The values that die at each step. One more entry, the last, has the inputs that nothing reads."""
    last = dict.fromkeys(inputs, -1)
    for index, step in enumerate(steps):
        last.update(dict.fromkeys((*step.operands, *step.values), index))
    returned = {leaf for leaf in leaves(outputs) if isinstance(leaf, Value)}
    dying: list[list[Value]] = [[] for _ in range(len(steps) + 1)]
    for value, index in last.items():
        if value not in returned:
            dying[index].append(value)
    return dying
