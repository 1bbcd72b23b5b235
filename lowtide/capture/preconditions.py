"""What ATen's kernels check of their data, as marks in the trace. `checks.py` turns the marks into checks.

The op itself cannot be relied on to raise: tracing may decompose it, or drop it if only its gradient is wanted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from lowtide.compat.schemas import OpOverload, bind_arguments, is_traced_whole
from lowtide.rewrites.decompositions.labels import CHECKED_LABELS
from lowtide.target.devices import target_of

aten = torch.ops.aten

_library = torch.library.Library("lowtide", "FRAGMENT")


def _mark(name: str, arguments: str) -> Any:
    _library.define(f"{name}({arguments}) -> ()")
    _library.impl(name, lambda *_: None, "CompositeExplicitAutograd")
    return fx.node.has_side_effect(getattr(torch.ops.lowtide, name).default)


# Every index is `ignored`, or from `start` up to `stop`. Only labels have one that is ignored.
IN_RANGE = _mark("in_range", "Tensor indices, SymInt start, SymInt stop, SymInt? ignored, bool is_index_error")
REQUIRE = _mark("require", "Tensor condition, str message")

Named = Mapping[str, Any]


def with_preconditions(decompositions: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    marking = {op: partial(_marked, op, rule, decompositions.get(op)) for op, rule in _RULES.items()}
    return {**decompositions, **marking}


def unmark_bodies(module: fx.GraphModule) -> None:
    """The body of a higher-order op runs as torch has it, and may have to be pointwise."""
    for body in (part for part in module.modules() if part is not module and isinstance(part, fx.GraphModule)):
        if marks := [node for node in body.graph.nodes if node.target in (IN_RANGE, REQUIRE)]:
            for node in marks:
                body.graph.erase_node(node)
            body.graph.eliminate_dead_code()
            body.recompile()


def _marked(op: OpOverload, rule: Callable[[Named], None], decomposition: Any, /, *args: Any, **kwargs: Any) -> Any:
    rule(bind_arguments(op, args, kwargs))
    return decomposition(*args, **kwargs) if decomposition else NotImplemented


def _along_a_dimension(named: Named, *, is_index_error: bool = True, wraps: bool = False) -> None:
    size = named["self"].shape[named["dim"]] if named["self"].dim() else 1
    IN_RANGE(named["index"], -size if wraps else 0, size, None, is_index_error)


def _flat(named: Named) -> None:
    IN_RANGE(named["index"], -named["self"].numel(), named["self"].numel(), None, True)


def _advanced_indexing(named: Named) -> None:
    sizes = list(named["self"].shape)
    for indices in named["indices"]:
        is_mask = indices is not None and indices.itemsize == 1
        if indices is not None and not is_mask:
            IN_RANGE(indices, -sizes[0], sizes[0], None, True)
        del sizes[: indices.dim() if is_mask else 1]


def _rows(named: Named, *, is_index_error: bool) -> None:
    IN_RANGE(named["indices"], 0, named["weight"].shape[0], None, is_index_error)


def _labels(named: Named) -> None:
    IN_RANGE(named["labels"], 0, named["classes"], named["ignore_index"], True)


def _margin_labels(named: Named, *, start: int) -> None:
    IN_RANGE(named["target"], start, named["self"].shape[-1] if named["self"].dim() else 1, None, False)


def _unpooling(named: Named) -> None:
    IN_RANGE(named["indices"], 0, math.prod(named["output_size"]), None, False)


def _probabilities(named: Named) -> None:
    """Extremes need no temporary, can be sharded, and are NaN if any element is."""
    for noun, tensor in (("input", named["self"]), ("target", named["target"])):
        if not _is_empty(tensor):
            REQUIRE((tensor.amin() >= 0) & (tensor.amax() <= 1), f"all elements of {noun} should be between 0 and 1")


def _divisor(named: Named) -> None:
    """Only a CPU raises for an integer division by zero. There a generated kernel would end the process."""
    dividend, divisor = named["self"], named["other"]
    tensors = [each for each in (dividend, divisor) if isinstance(each, Tensor)]
    if named.get("rounding_mode", "floor") is None or not all(map(_is_integer, (dividend, divisor))):
        return
    if any(_is_empty(each) or not target_of(each.device).is_cpu for each in tensors):
        return
    if isinstance(divisor, Tensor):
        REQUIRE(divisor.ne(0).all(), "ZeroDivisionError")
    elif type(divisor) is int and divisor == 0:
        REQUIRE(dividend.new_zeros((), dtype=torch.bool), "ZeroDivisionError")


def _is_integer(operand: Any) -> bool:
    if isinstance(operand, Tensor):
        return not (operand.is_floating_point() or operand.is_complex())
    return isinstance(operand, (int, torch.SymInt))


def _is_empty(tensor: Tensor) -> bool:
    return any(type(size) is int and size == 0 for size in tensor.shape)


def _overloads(names: str) -> list[OpOverload]:
    packets = [getattr(aten, name) for name in names.split()]
    found = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [op for op in found if is_traced_whole(op)]


_BY_NAME: dict[str, Callable[[Named], None]] = {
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
    "binary_cross_entropy": _probabilities,
    "div floor_divide remainder fmod": _divisor,
}
_RULES = {op: rule for names, rule in _BY_NAME.items() for op in _overloads(names)} | {CHECKED_LABELS: _labels}
