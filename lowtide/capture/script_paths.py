"""The check that a call takes the same path through a script as the call that was traced.

A script chooses its path by reading values from tensors. The check repeats those reads, with only the ops that they
need, and changes nothing: it writes to copies, and puts the generators back.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.dispatch import OpOverload
from lowtide.execute.failures import generators_of, generators_set_to

# The `repr` of each value that was read, in order. Unlike the values, those of two NaNs are equal.
Answers = tuple[str, ...]


class _Elsewhere(Exception):
    """The read at `index` gave `value`, so the ops after it do not apply."""

    def __init__(self, index: int, value: Any) -> None:
        self.index, self.value = index, value


@torch.compiler.disable
def expect(index: int, answer: str | None, op: OpOverload, *args: Any, **kwargs: Any) -> None:
    if repr(value := op(*args, **kwargs)) != answer:
        raise _Elsewhere(index, value)


@dataclass(frozen=True)
class Check:
    """`run` calls `expect` for each read. `written` are the inputs that it writes to, and `devices` where it draws."""

    run: Callable[..., Any]
    answers: Answers
    written: Collection[int]
    devices: Collection[torch.device]
    reads_weights: bool

    def departure(self, tensors: Sequence[Tensor]) -> tuple[int, Any] | None:
        """The first read that has another value than was traced, and that value."""
        if not self.answers:
            return None
        states = [generator.clone_state() for generator in generators_of(self.devices)]
        with torch.no_grad(), generators_set_to(self.devices, states):
            try:
                self.run(*(tensor.clone() if at in self.written else tensor for at, tensor in enumerate(tensors)))
            except _Elsewhere as elsewhere:
                return elsewhere.index, elsewhere.value
        return None


ALWAYS = Check(lambda: None, (), (), (), reads_weights=False)
