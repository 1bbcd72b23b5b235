"""The check that an FX graph makes of its inputs, since it has no Dynamo to guard what the passes assumed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import sympy
from torch import Tensor, nn

from lowtide.compat.dataless import has_data
from lowtide.graph.ir import Value
from lowtide.graph.sizes import concrete, evaluate, is_symbolic, symbols_in


class InputCheck(nn.Module):
    """`expected` has each input's name, and a tensor's type, a size or a constant. `written` are positions in it."""

    _is_impure = True  # for FX's dead code elimination

    def __init__(
        self, expected: Sequence[tuple[str, Any]], conditions: Sequence[Any], written: Collection[int]
    ) -> None:
        super().__init__()
        self.expected, self.conditions, self.written = expected, conditions, written

    def forward(self, *inputs: Any) -> None:
        pairs = [(name, wanted, given) for (name, wanted), given in zip(self.expected, inputs, strict=True)]
        sizes: dict[sympy.Symbol, int] = {}
        for _, wanted, given in pairs:
            sizes = {x: size for x, size in _sizes(wanted, given) if isinstance(x, sympy.Symbol)} | sizes
        for name, wanted, given in pairs:
            if not _fits(wanted, given, sizes):
                raise ValueError(f"this graph was made for {name} = {_text(wanted)}, not {_text(given)}")
        for condition in self.conditions:
            if symbols_in([condition]) <= sizes.keys() and not evaluate(condition, sizes):
                raise ValueError(f"this graph was made for sizes with {condition}, not {sizes}")
        if self.written:
            self._check_sharing(inputs)

    def _check_sharing(self, inputs: Sequence[Any]) -> None:
        tensors = {index: x for index, x in enumerate(inputs) if isinstance(x, Tensor) and has_data(x) and x.numel()}
        memory = {index: tensor.untyped_storage().data_ptr() for index, tensor in tensors.items()}
        holders = Counter(memory.values())
        for index in (index for index in self.written if holders[memory.get(index, 0)] > 1):
            raise ValueError(f"this graph writes to {self.expected[index][0]}, which shares memory with another input")


def _sizes(wanted: Any, given: Any) -> list[tuple[Any, Any]]:
    """Each size that `given` must have, with the one that it has."""
    if not isinstance(wanted, Value):
        return [(wanted, given)] if is_symbolic(wanted) and isinstance(given, int) else []
    if not isinstance(given, Tensor) or given.dim() != wanted.rank:
        return []
    return [*zip(wanted.shape, given.shape, strict=True), *zip(wanted.stride, given.stride(), strict=True)]


def _fits(wanted: Any, given: Any, sizes: dict[sympy.Symbol, int]) -> bool:
    if not isinstance(wanted, Value):
        if is_symbolic(wanted):
            return isinstance(given, int) and (
                not symbols_in([wanted]) <= sizes.keys() or evaluate(wanted, sizes) == given
            )
        return type(given) is type(wanted) and repr(given) == repr(wanted)
    if not isinstance(given, Tensor) or (given.dim(), given.dtype, given.device) != (
        wanted.rank,
        wanted.dtype,
        wanted.device,
    ):
        return False
    if not symbols_in((*wanted.shape, *wanted.stride)) <= sizes.keys():
        return True  # the input that gives the size is the one at fault
    strides = zip(given.shape, given.stride(), concrete(wanted.stride, sizes), strict=True)
    same_strides = not given.numel() or all(size == 1 or a == b for size, a, b in strides)
    return given.shape == concrete(wanted.shape, sizes) and same_strides


def _text(thing: Any) -> str:
    if isinstance(thing, Tensor):
        thing = Value("", tuple(thing.shape), thing.stride(), thing.dtype, thing.device)
    return (
        f"{thing.describe()} with strides {thing.stride} on {thing.device}" if isinstance(thing, Value) else repr(thing)
    )
