"""What a learning-rate scheduler's `step()` can change, judged without running it."""

from __future__ import annotations

import dis
import inspect
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF", "DELETE_")
_HARMLESS_METHODS = {*dir(math), "get", "item"}
_WRITING_BUILTINS = {"setattr", "delattr", "next", "exec", "eval"}


@dataclass
class Schedule:
    objects: list[Any] = field(default_factory=list)  # its schedulers and their parameter groups
    tensors: list[Tensor] = field(default_factory=list)  # such as a rate, which is filled in place
    runs_user_code: bool = False
    may_write_elsewhere: bool = False

    @classmethod
    def of(cls, scheduler: LRScheduler) -> Schedule:
        groups = scheduler.optimizer.param_groups
        schedule = cls(objects=list(groups))
        pending, seen = [scheduler, *(value for group in groups for key, value in group.items() if key != "params")], {}
        while pending:
            if id(value := pending.pop()) not in seen:
                seen[id(value)] = value
                pending += schedule._visit(value)
        return schedule

    def _visit(self, value: Any) -> Iterator[Any]:
        """Notes what `value` means for the schedule, and gives what it leads to."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, LRScheduler):
            self.objects.append(value)
            yield from vars(value).values()
            for kind in (kind for kind in type(value).__mro__[:-1] if kind.__module__ != LRScheduler.__module__):
                yield from (member for name, member in vars(kind).items() if name != "__init__")
        elif isinstance(value, partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, FunctionType):
            self.runs_user_code = True
            self.may_write_elsewhere |= any(map(_may_write, _instructions(value.__code__)))
            yield from _variables(value)
        elif callable(value) and not inspect.isbuiltin(value) and getattr(value, "__module__", "") != "builtins":
            self.runs_user_code = self.may_write_elsewhere = True


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


def _variables(function: FunctionType) -> Iterator[Any]:
    names = {each.argval for each in _instructions(function.__code__) if each.opname == "LOAD_GLOBAL"}
    yield from (function.__globals__[name] for name in names & function.__globals__.keys())
    yield from inspect.getclosurevars(function).nonlocals.values()


def _may_write(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    if name == "LOAD_METHOD" or (name == "LOAD_ATTR" and sys.version_info >= (3, 12) and (instruction.arg or 0) & 1):
        return instruction.argval not in _HARMLESS_METHODS
    return name.startswith(_STORES) or (name == "LOAD_GLOBAL" and instruction.argval in _WRITING_BUILTINS)
