"""A run is the consecutive nodes that one call of a layer made. Equal runs have equal keys."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from lowtide.compat.caches import checkpoint_policy_of
from lowtide.compat.dynamo_graphs import example_of
from lowtide.compat.symbolic import SYMBOLIC_NUMBERS, expression_of

_CALL = "lowtide_layer_call"


def mark_as_one_call(nodes: Sequence[fx.Node]) -> None:
    """A node keeps a mark for each layer that it is in, the outermost first."""
    call = object()
    for node in nodes:
        node.meta[_CALL] = call, *calls_of(node)


def calls_of(node: fx.Node) -> tuple[object, ...]:
    return node.meta.get(_CALL, ())


def unmarked(meta: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in meta.items() if name != _CALL}


@dataclass(frozen=True, eq=False)
class Run:
    """`inputs` are the other nodes that it reads, in the order of first use. `key` knows them only by that order."""

    nodes: Sequence[fx.Node]
    inputs: list[fx.Node]
    key: Hashable

    @classmethod
    def of(cls, nodes: Sequence[fx.Node], attribute: Callable[[str], Any]) -> Run:
        """`attribute` gives what a `get_attr` node names."""
        numbers = {node: number for number, node in enumerate(nodes)}
        inputs = [*dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in numbers)]
        numbers |= {node: ~number for number, node in enumerate(inputs)}
        calls = tuple(
            (node.op, _target(node, attribute), _spelled((node.args, node.kwargs), numbers)) for node in nodes
        )
        return cls(nodes, inputs, calls)


def kind_of(example: Any) -> Any:
    """All that a trace can depend on, of a fake tensor or a number. Comparing two adds no guard."""
    if not isinstance(example, Tensor):
        return type(example), expression_of(example) if isinstance(example, SYMBOLIC_NUMBERS) else id(example)
    flags = example.requires_grad, example.is_conj(), example.is_neg()
    return type(example), *layout_of(example), *flags


def layout_of(tensor: Tensor) -> tuple[Hashable, ...]:
    shape = tuple(map(expression_of, tensor.shape))
    stride = tuple(expression_of(step) for size, step in zip(shape, tensor.stride(), strict=True) if size != 1)
    return tensor.dtype, tensor.device, shape, stride, expression_of(tensor.storage_offset())


def _target(node: fx.Node, attribute: Callable[[str], Any]) -> Any:
    if node.op == "placeholder":
        return kind_of(example_of(node)) if "example_value" in node.meta else None
    if node.op != "get_attr":
        return node.target
    body = attribute(str(node.target))
    if not isinstance(body, fx.GraphModule):
        return id(body)
    return Run.of(list(body.graph.nodes), lambda name: getattr(body, name)).key, checkpoint_policy_of(body)


def _spelled(nest: Any, numbers: dict[fx.Node, int]) -> Any:
    """With types, since `1`, `1.0` and `True` are equal in Python and not to an op."""
    if isinstance(nest, fx.Node):
        return numbers[nest]
    if isinstance(nest, (list, tuple)):
        return type(nest), *(_spelled(item, numbers) for item in nest)
    if isinstance(nest, dict):
        return dict, _spelled(list(nest.items()), numbers)
    if isinstance(nest, slice):
        return slice, _spelled((nest.start, nest.stop, nest.step), numbers)
    if isinstance(nest, (float, complex)):
        return type(nest), repr(nest)
    return type(nest), nest if isinstance(nest, Hashable) and not isinstance(nest, Tensor) else id(nest)
