"""A stretch as a Python function, which is compiled like any other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowtide.capture.function import compile_function
from lowtide.capture.patches.numbers import Rates
from lowtide.capture.stretches.stretch import Program, Statement
from lowtide.lazy.programs import DEFERRED, RECORDED
from lowtide.options import Options
from lowtide.origins import caller_at
from lowtide.remarks import Edit, Refusal

# After these first steps, a stretch is compiled only once it has come back in another step.
_FIRST_STEPS = 2
# The most steps that may bring a new stretch: in a row, and in all.
_MOST_IN_A_ROW, _MOST_IN_ALL = 8, 64


class Programs:
    """The stretches of one optimizer. `refusal` is set once it is clear that they will not stop changing."""

    def __init__(self, options: Options) -> None:
        self.refusal: Refusal | None = None
        self._options = replace(options, disable=options.disable | {RECORDED, DEFERRED}, offload=None)
        self._written: dict[Program, tuple[Callable[..., Any], int]] = {}  # with the step that brought it
        self._compiled: dict[Program, Callable[..., Any]] = {}
        self._texts: set[str] = set()
        self._step = 0
        self._changing_steps: list[int] = []

    def begin_step(self) -> None:
        self._step += 1

    def run(self, program: Program, tensors: list[Tensor], numbers: list[float]) -> Sequence[Tensor]:
        function = self._compiled.get(program) or self._function_for(program)
        return function(tensors, Rates(numbers))

    def _function_for(self, program: Program) -> Callable[..., Any]:
        if program not in self._written:
            self._note_change(program)
            self._written[program] = _as_python(program), self._step
        function, step = self._written[program]
        if program.work < 2 or (step == self._step > _FIRST_STEPS):
            return function
        self._compiled[program] = compile_function(function, self._options)
        return self._compiled[program]

    def _note_change(self, program: Program) -> None:
        steps = self._changing_steps
        if self._step not in steps:
            steps.append(self._step)
        in_a_row = len(steps) >= _MOST_IN_A_ROW and steps[-_MOST_IN_A_ROW] > self._step - _MOST_IN_A_ROW
        if in_a_row or len(steps) > _MOST_IN_ALL:
            line = next(
                (each for each in program.statements if each.text not in self._texts), program.statements[0]
            ).line
            reason = "the optimizer runs as written: its ops keep changing, so it would compile again and again"
            hint = Edit("keep shapes, counts and integer arguments the same from step to step")
            self.refusal = self.refusal or Refusal("capture", reason, str(line or ""), hint)
        self._texts.update(each.text for each in program.statements)


def _as_python(program: Program) -> Callable[..., Any]:
    """Run uncompiled, it frees each temporary after its last use."""
    callers = {line: f"at{index}" for index, line in enumerate(dict.fromkeys(each.line for each in program.statements))}
    last_uses = {index: at for at, each in enumerate(program.statements) for index in (*each.operands, *each.results)}
    body = [f"{_names([index for index, _ in program.inputs])} = tensors"]
    for at, statement in enumerate(program.statements):
        body.append(_assignment(statement, callers[statement.line]))
        used = sorted({*statement.operands, *statement.results} - {*program.outputs})
        body += [f"del {_name(index)}" for index in used if index >= 0 and last_uses[index] == at]
    text = "\n    ".join(["def stretch(tensors, rates):", *body, f"return {_names(program.outputs)}"])
    names: dict[str, Any] = {"torch": torch, "device": torch.device}
    names |= {name: caller_at(line) for line, name in callers.items()}
    exec(compile(text, "<lowtide stretch>", "exec"), names)
    return names["stretch"]


def _assignment(statement: Statement, caller: str) -> str:
    call = f"{caller}({statement.text.format(*map(_name, statement.operands))})"
    if not statement.results:
        return call
    return f"{_names(statement.results) if statement.unpacks else _name(statement.results[0])} = {call}"


def _name(index: int) -> str:
    return f"tensor{index}" if index >= 0 else f"rates.values[{~index}]"


def _names(indices: Sequence[int]) -> str:
    return f"[{', '.join(map(_name, indices))}]"
