"""Recorded calls as a function, which is compiled like any other. Records of equal structure share one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from lowtide import registrations
from lowtide.capture.origins import Line
from lowtide.capture.outside.calls import Call, Ref, differentiated_for, needed_by
from lowtide.compat.dispatch import named_arguments
from lowtide.compat.schemas import gives_one_tensor, number_arguments, shape_arguments
from lowtide.compat.subclass import as_on_a_new_thread
from lowtide.options import Options

RULE = "record_output"


@dataclass
class Site:
    """A compiled graph whose outputs are recorded. `structures` are the functions that its records have needed."""

    options: Options
    source: str
    structures: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Outcome:
    values: dict[Call, Sequence[Tensor]]
    gradients: dict[Call, Tensor | None]


def run_compiled(site: Site, wanted: Sequence[Call], tangents: Mapping[Call, Tensor]) -> Outcome:
    """The results of `wanted`, and the gradients that `tangents` give to the copied operands."""
    source = _Source(wanted, tangents)
    site.structures |= {source.text}
    options = replace(site.options, disable=site.options.disable | {RULE}, offload=None)
    function = _compiled(source.text, tuple(source.lines), options, registrations.version())
    with as_on_a_new_thread(), torch.set_grad_enabled(bool(tangents)):
        copies = [
            call.copy.detach().requires_grad_(call in source.trained) for call in source.copies if call.copy is not None
        ]
        values, gradients = function(*copies, *source.numbers, *tangents.values())
    return Outcome(dict(zip(wanted, values, strict=True)), dict(zip(source.trained, gradients, strict=True)))


@lru_cache(maxsize=256)
def _compiled(text: str, lines: tuple[Line | None, ...], options: Options, _: int) -> Callable[..., Any]:
    from lowtide.capture.function import compile_function  # its backend is what makes records

    names: dict[str, Any] = {"torch": torch}
    names |= {f"at{index}": _caller_at(line) for index, line in enumerate(lines)}
    exec(compile(text, "<lowtide record>", "exec"), names)
    return compile_function(names["record"], options)


def _caller_at(line: Line | None) -> Callable[..., Any]:
    """A function that makes a call from the user's line, so that reports name that line."""
    code = (lambda op, /, *args, **kwargs: op(*args, **kwargs)).__code__
    return FunctionType(code.replace(co_filename=line.file, co_firstlineno=line.number) if line else code, globals())


class _Source:
    """The text has no size and no number that may change between steps. Those are `numbers`, and are passed in."""

    def __init__(self, wanted: Sequence[Call], tangents: Mapping[Call, Tensor]) -> None:
        calls = needed_by([*wanted, *tangents])
        self.copies = [call for call in calls if call.op is None]
        self.trained = [call for call in differentiated_for(tangents) if call.op is None]
        self.numbers: list[Any] = []
        self.lines: dict[Line | None, str] = {}
        self._names = {call: [f"copy{index}"] for index, call in enumerate(self.copies)}
        self._sizes: dict[int, str] = {}
        self._body: list[str] = []
        for call in self.copies:
            self._note_sizes(call)
        kept, last_write = {}, max((call.number for call in calls if call.is_write), default=-1)
        for call in (call for call in calls if call.op is not None):
            self._write_call(call)
            if call in tangents or call in wanted:
                names = self._names[call]
                kept[call] = [self._assigned(f"{x}.clone()") for x in names] if call.number < last_write else names
        given = [f"tangent{index}" for index in range(len(tangents))]
        outputs, inputs = [kept[call][0] for call in tangents], [self._names[call][0] for call in self.trained]
        gradients = f"torch.autograd.grad({_list(outputs)}, {_list(inputs)}, {_list(given)}, allow_unused=True)"
        values = _list([_list([f"{name}.detach()" for name in kept[call]]) for call in wanted])
        numbers = [f"number{index}" for index in range(len(self.numbers))]
        parameters = ", ".join([*(self._names[call][0] for call in self.copies), *numbers, *given])
        body = [*self._body, f"return {values}, {gradients if tangents else '()'}"]
        self.text = "\n    ".join([f"def record({parameters}):", *body])

    def _write_call(self, call: Call) -> None:
        assert call.op
        named = named_arguments(call.op, tuple(call.args), dict(call.kwargs))
        arguments = [f"{name}=" * (name in call.kwargs) + self._text(x, name, call) for name, x in named.items()]
        # A float that changes becomes a tensor, which may take another overload.
        op = call.op.overloadpacket if any(type(x) is float for x in named.values()) else call.op
        caller = self.lines.setdefault(call.line, f"at{len(self.lines)}")
        result = self._assigned(f"{caller}(torch.ops.{op}, {', '.join(arguments)})")
        parts = [f"{result}[{index}]" for index in range(len(call.results))]
        self._names[call] = [result] if gives_one_tensor(call.op) else parts
        self._note_sizes(call)

    def _text(self, argument: Any, name: str, call: Call) -> str:
        assert call.op
        if isinstance(argument, Ref):
            is_cut = argument.call.is_differentiable and not (call.is_differentiable and argument.requires_grad)
            return self._names[argument.call][argument.index] + ".detach()" * is_cut
        if isinstance(argument, (list, tuple)):
            return _list([self._text(each, name, call) for each in argument])
        if isinstance(argument, float) and not math.isfinite(argument):
            return f"float('{argument}')"
        if name in shape_arguments(call.op) and type(argument) is int:
            return str(argument) if argument < 2 else self._sizes.get(argument) or self._passed_in(argument)
        if name in number_arguments(call.op) and type(argument) in (int, float):
            return self._passed_in(argument)
        return repr(argument)

    def _assigned(self, expression: str) -> str:
        self._body.append(f"{(name := f'value{len(self._body)}')} = {expression}")
        return name

    def _passed_in(self, number: Any) -> str:
        self.numbers.append(number)
        return f"number{len(self.numbers) - 1}"

    def _note_sizes(self, call: Call) -> None:
        """A later shape is written in these terms. As a number of its own, it would not be known to equal them."""
        for name, like in zip(self._names[call], call.results, strict=False):
            for start in range(like.ndim):
                self._sizes.setdefault(like.shape[start], f"{name}.shape[{start}]")
            for first, last in combinations(range(like.ndim), 2):
                product = " * ".join(f"{name}.shape[{dim}]" for dim in range(first, last + 1))
                self._sizes.setdefault(math.prod(like.shape[first : last + 1]), product)


def _list(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"
