"""The integers that ATen's kernels refuse: an index that is out of range, and a divisor of zero."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide.compat.schemas import OpOverload

Named = Mapping[str, Any]

DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


class IndexRange(NamedTuple):
    """Each index must be from `start` up to `stop`. If not, the kernel raises an `IndexError` or a `RuntimeError`."""

    indices: Tensor
    start: int
    stop: int
    is_index_error: bool = True


def index_ranges(op: OpOverload, named: Named) -> list[IndexRange]:
    rule = INDEXING.get(_name(op))
    return list(rule(named)) if rule else []


def are_within(indices: Tensor, start: int, stop: int) -> bool:
    return not indices.numel() or start <= int(indices.min()) <= int(indices.max()) < stop


def divides_integers(op: OpOverload, named: Named) -> bool:
    is_rounded = _name(op) in DIVISIONS and named.get("rounding_mode", "floor") is not None
    return is_rounded and _is_integer(named["self"]) and _is_integer(named["other"])


def _name(op: OpOverload) -> str:
    return op.overloadpacket.__name__.removesuffix("_")


def _is_integer(operand: Any) -> bool:
    if isinstance(operand, Tensor):
        return not (operand.is_floating_point() or operand.is_complex())
    return isinstance(operand, (int, torch.SymInt))


def _along_a_dimension(named: Named, *, is_index_error: bool = True, wraps: bool = False) -> Iterator[IndexRange]:
    size = named["self"].shape[named["dim"]] if named["self"].dim() else 1
    yield IndexRange(named["index"], -size if wraps else 0, size, is_index_error)


def _flat(named: Named) -> Iterator[IndexRange]:
    yield IndexRange(named["index"], -named["self"].numel(), named["self"].numel())


def _advanced_indexing(named: Named) -> Iterator[IndexRange]:
    sizes = list(named["self"].shape)
    for indices in named["indices"]:
        is_mask = indices is not None and indices.itemsize == 1
        if indices is not None and not is_mask:
            yield IndexRange(indices, -sizes[0], sizes[0])
        del sizes[: indices.dim() if is_mask else 1]


def _rows(named: Named, *, is_index_error: bool) -> Iterator[IndexRange]:
    yield IndexRange(named["indices"], 0, named["weight"].shape[0], is_index_error)


def _margin_labels(named: Named, *, start: int) -> Iterator[IndexRange]:
    yield IndexRange(named["target"], start, named["self"].shape[-1] if named["self"].dim() else 1, False)


def _unpooling(named: Named) -> Iterator[IndexRange]:
    yield IndexRange(named["indices"], 0, math.prod(named["output_size"]), False)


_BY_NAMES: dict[str, Callable[[Named], Iterator[IndexRange]]] = {
    "gather scatter scatter_add scatter_reduce": partial(_along_a_dimension, is_index_error=False),
    "index_select index_add index_copy index_reduce": _along_a_dimension,
    "index_fill": partial(_along_a_dimension, wraps=True),
    "take put": _flat,
    "index index_put": _advanced_indexing,
    "embedding": partial(_rows, is_index_error=True),
    "_embedding_bag _embedding_bag_forward_only": partial(_rows, is_index_error=False),
    "multi_margin_loss": partial(_margin_labels, start=0),
    "multilabel_margin_loss_forward": partial(_margin_labels, start=-1),
    "max_unpool2d max_unpool3d": _unpooling,
}
INDEXING = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
