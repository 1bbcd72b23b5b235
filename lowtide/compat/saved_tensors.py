"""What autograd's own nodes keep for backward."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from torch import Tensor


def saved_behind(tensors: Iterable[Tensor], seen: set[int]) -> Iterator[Tensor]:
    """Those that the ops which led to `tensors` have saved. `seen` collects the nodes, which are visited only once."""
    pending = [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and (number := node._sequence_nr()) not in seen:
            seen.add(number)
            pending += [earlier for earlier, _ in node.next_functions]
            yield from _saved_by(node)


def _saved_by(node: Any) -> Iterator[Tensor]:
    """They are not unpacked, which would run a checkpoint again."""
    for name in _slots(node.__class__):
        with suppress(RuntimeError):  # a backward has freed them
            slot = getattr(node, name)
            packed = (each.data for each in (slot if isinstance(slot, tuple) else (slot,)) if each is not None)
            yield from (each for each in packed if isinstance(each, Tensor))


@cache
def _slots(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
