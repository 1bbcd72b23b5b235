"""The results of a step as a flat table of named values, so that a mismatch can be named."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor, nn

_PLAIN = (bool, int, float, complex, str, bytes, type(None))


def named_leaves(nest: Any) -> dict[str, Any]:
    """Tensors and plain values by path, such as `output.logits` or `input[0]`.

    Of other objects, such as a key-value cache, only the tensors among their attributes count.
    """
    return dict(_walk(nest, "", tensors_only=False, ancestors=()))


def snapshot(nest: Any) -> dict[str, Any]:
    """`named_leaves` with the tensors copied, so that later steps leave them alone."""
    leaves = named_leaves(nest)
    return {name: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for name, leaf in leaves.items()}


def first_loss(output: Any) -> Tensor:
    """What a training loop would differentiate: the `loss` of an output that has one, or else its first tensor."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    for leaf in named_leaves(output if loss is None else loss).values():
        if isinstance(leaf, Tensor):
            return leaf
    raise TypeError(f"the output, a {type(output).__name__}, holds no tensor to differentiate")


def training_state(model: nn.Module | None, inputs: Any) -> dict[str, Any]:
    """What a forward and backward may change: gradients, buffers and the inputs themselves."""
    tensors = {name: leaf for name, leaf in named_leaves({"input": inputs}).items() if isinstance(leaf, Tensor)}
    differentiable = {name: tensor for name, tensor in tensors.items() if tensor.is_leaf}
    if model is not None:
        differentiable |= dict(model.named_parameters())
        tensors |= dict(model.named_buffers())
    return tensors | {f"{name}.grad": tensor.grad for name, tensor in differentiable.items()}


def _walk(node: Any, path: str, *, tensors_only: bool, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(node, (Tensor, *_PLAIN)):
        if isinstance(node, Tensor) or not tensors_only:
            yield path, node
        return
    if id(node) in ancestors or isinstance(node, type):
        return
    if isinstance(node, (list, tuple)):
        children = {f"{path}[{index}]": child for index, child in enumerate(node)}
    else:
        tensors_only = tensors_only or not (isinstance(node, Mapping) or is_dataclass(node))
        items = node if isinstance(node, Mapping) else getattr(node, "__dict__", {})
        children = {f"{path}.{key}" if path else str(key): child for key, child in items.items()}
    for name, child in children.items():
        yield from _walk(child, name, tensors_only=tensors_only, ancestors=(*ancestors, id(node)))
