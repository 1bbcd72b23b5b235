"""What ATen's kernels check of their data, as marks in the trace. `checks.py` turns the marks into checks.

The op itself cannot be relied on to raise: tracing may decompose it, or drop it if only its gradient is wanted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from lowtide.compat.schemas import OpOverload, bind_arguments, is_traced_whole
from lowtide.graph.domains import DIVISIONS, INDEXING, Named, divides_integers, index_ranges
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


def _ranges(op: OpOverload, named: Named) -> None:
    for each in index_ranges(op, named):
        IN_RANGE(each.indices, each.start, each.stop, None, each.is_index_error)


def _labels(named: Named) -> None:
    IN_RANGE(named["labels"], 0, named["classes"], named["ignore_index"], True)


def _probabilities(named: Named) -> None:
    """Extremes need no temporary, can be sharded, and are NaN if any element is."""
    for noun, tensor in (("input", named["self"]), ("target", named["target"])):
        if not _is_empty(tensor):
            REQUIRE((tensor.amin() >= 0) & (tensor.amax() <= 1), f"all elements of {noun} should be between 0 and 1")


def _divisor(op: OpOverload, named: Named) -> None:
    """Only a CPU raises for an integer division by zero. There a generated kernel would end the process."""
    if not divides_integers(op, named):
        return
    dividend, divisor = named["self"], named["other"]
    tensors = [each for each in (dividend, divisor) if isinstance(each, Tensor)]
    if any(_is_empty(each) or not target_of(each.device).is_cpu for each in tensors):
        return
    if isinstance(divisor, Tensor):
        REQUIRE(divisor.ne(0).all(), "ZeroDivisionError")
    elif type(divisor) is int and divisor == 0:
        REQUIRE(dividend.new_zeros((), dtype=torch.bool), "ZeroDivisionError")


def _is_empty(tensor: Tensor) -> bool:
    return any(type(size) is int and size == 0 for size in tensor.shape)


def _overloads(names: Iterable[str]) -> list[OpOverload]:
    packets = [getattr(aten, name) for name in names]
    found = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [op for op in found if is_traced_whole(op)]


_RULES: dict[OpOverload, Callable[[Named], None]] = {
    **{op: partial(_ranges, op) for op in _overloads(INDEXING)},
    **{op: partial(_divisor, op) for op in _overloads(DIVISIONS)},
    **dict.fromkeys(_overloads(["binary_cross_entropy"]), _probabilities),
    CHECKED_LABELS: _labels,
}
