"""Recorded calls as a function, which is compiled like any other. Records of equal structure share one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from lowtide import registrations
from lowtide.compat.dispatch import named_arguments
from lowtide.compat.schemas import gives_one_tensor, number_arguments, shape_arguments
from lowtide.compat.subclass import as_on_a_new_thread, expect_changes
from lowtide.graph.ops import Kind, info_of
from lowtide.lazy.calls import STRICT_VIEWS, Call, Ref, Source, differentiated_for, needed_by
from lowtide.options import Options
from lowtide.origins import Line, caller_at
from lowtide.policy import policy

RECORDED, DEFERRED = "record_output", "defer_output"
_JOINS = (torch.ops.aten.cat.default, torch.ops.aten.stack.default)


@dataclass
class Site:
    """A graph's output that `rule` made lazy. `structures` are the functions that its records have had compiled."""

    rule: str
    options: Options
    source: str
    structures: frozenset[str] = frozenset()

    @property
    def keeps_changing(self) -> bool:
        return len(self.structures) >= policy().most_structures


@dataclass(frozen=True)
class Outcome:
    values: Sequence[Tensor]
    gradients: Mapping[Source, Tensor | None]


def run(
    site: Site, wanted: Sequence[Call], tangents: Mapping[Call, Tensor], *, compiled: bool, for_any_batch: bool = False
) -> Outcome:
    """The results of `wanted`, and the gradients that `tangents` give to the sources.

    Code is compiled for the present sizes until they change, unless it is `for_any_batch` from the start.
    """
    program = _Program(wanted, tangents)
    function = _function(program.text, tuple(program.lines))
    if compiled:
        site.structures |= {program.text}
        options = replace(site.options, disable=site.options.disable | {RECORDED, DEFERRED}, offload=None)
        function = _compiled(function, options, registrations.version())
    with as_on_a_new_thread(), torch.set_grad_enabled(bool(tangents)):
        sources = [source.value.detach().requires_grad_(source in program.trained) for source in program.sources]
        given = [tangent.detach() for tangent in tangents.values()]
        for tensor in (*sources, *given) if for_any_batch else ():
            expect_changes(tensor, [dim for dim, size in enumerate(tensor.shape) if size not in program.fixed_sizes])
        values, gradients = function(*sources, *program.numbers, *given)
    return Outcome(values, dict(zip(program.trained, gradients, strict=True)))


@lru_cache(maxsize=256)
def _function(text: str, lines: tuple[Line | None, ...]) -> Callable[..., Any]:
    names: dict[str, Any] = {"torch": torch, "device": torch.device, "owned": _owned}
    names |= {f"at{index}": caller_at(line) for index, line in enumerate(lines)}
    exec(compile(text, "<lowtide record>", "exec"), names)
    return names["record"]


@lru_cache(maxsize=256)
def _compiled(function: Callable[..., Any], options: Options, _: int) -> Callable[..., Any]:
    # The compiler makes lazy tensors, and their records go through the compiler: the one import that points upward.
    from lowtide.capture.function import compile_function

    return compile_function(function, options)


def _owned(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.clone(memory_format=torch.contiguous_format)


class _Program:
    """The text has no size and no number that may change between steps. Those are `numbers`, and are passed in."""

    def __init__(self, wanted: Sequence[Call], tangents: Mapping[Call, Tensor]) -> None:
        calls = needed_by([*wanted, *tangents])
        self.sources = [call for call in calls if isinstance(call, Source)]
        self.trained = [call for call in differentiated_for(tangents) if isinstance(call, Source)]
        weights = [call.operands[-1].like for call in calls if info_of(call.op).kind is Kind.PRODUCT]
        self.fixed_sizes = {0, 1, 2, *(size for weight in weights for size in weight.shape[-2:])}
        self.numbers: list[Any] = []
        self.lines: dict[Line | None, str] = {}
        self._names: dict[Call, list[str]] = {call: [f"source{index}"] for index, call in enumerate(self.sources)}
        self._sizes: dict[int, str] = {}
        self._body: list[str] = []
        for source in self.sources:
            self._note_sizes(source)
        for call in (call for call in calls if not isinstance(call, Source)):
            self._write_call(call)
        given = [f"tangent{index}" for index in range(len(tangents))]
        outputs, inputs = (_list([self._names[call][0] for call in each]) for each in (tangents, self.trained))
        gradients = f"torch.autograd.grad({outputs}, {inputs}, {_list(given)}, allow_unused=True)" if tangents else "()"
        values = _list([self._names[call][0] for call in wanted])
        # The gradient of a part of a `cat` is a view of the wide one, which would have to exist for it.
        if parts := {ref.call for call in calls if call.op in _JOINS for ref in call.operands} & {*self.trained}:
            whole = self._assigned(gradients)
            gradients = _list([f"{'owned' if x in parts else ''}({whole}[{at}])" for at, x in enumerate(self.trained)])
        numbers = [f"number{index}" for index in range(len(self.numbers))]
        parameters = ", ".join([*(self._names[call][0] for call in self.sources), *numbers, *given])
        self.text = "\n    ".join([f"def record({parameters}):", *self._body, f"return {values}, {gradients}"])

    def _write_call(self, call: Call) -> None:
        named = named_arguments(call.op, tuple(call.args), dict(call.kwargs))
        if call.op in STRICT_VIEWS:
            named["self"] = _before_reshaping(call)
        texts = {name: self._text(argument, name, call) for name, argument in named.items()}
        arguments = [f"{name}={text}" if name in call.kwargs else text for name, text in texts.items()]
        # A float that changes becomes a tensor, which may take another overload.
        op = call.op.overloadpacket if any(type(x) is float for x in named.values()) else call.op
        caller = self.lines.setdefault(call.line, f"at{len(self.lines)}")
        result = self._assigned(f"{caller}(torch.ops.{op}, {', '.join(arguments)})")
        parts = [f"{result}[{index}]" for index in range(len(call.results))]
        self._names[call] = [result] if gives_one_tensor(call.op) else parts
        self._note_sizes(call)

    def _text(self, argument: Any, name: str, call: Call) -> str:
        if isinstance(argument, Ref):
            is_written = call.is_write and argument is call.operands[0]
            has_history = any(each.is_differentiable for each in (argument.call, *(() if is_written else call.after)))
            is_cut = has_history and not (call.is_differentiable and argument.requires_grad)
            variable = self._names[argument.call][argument.index]
            return f"{variable}.detach()" if is_cut else variable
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


def _before_reshaping(view: Call) -> Ref:
    """What a chain of `view` calls starts from. After a split and a merge, sympy does not recognise the rows."""
    ref = view.operands[0]
    while ref.call.op in STRICT_VIEWS and ref.call.is_differentiable == view.is_differentiable == ref.requires_grad:
        ref = ref.call.operands[0]
    return ref


def _list(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"
