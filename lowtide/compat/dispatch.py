"""The private names needed to watch and replace the ATen calls of an eager run."""

from __future__ import annotations

from typing import Any

from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "aliased_arguments",
    "named_arguments",
    "return_and_correct_aliasing",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
]


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were passed, by their names in the schema, positional ones first."""
    return {argument.name: value for argument, value in zip(op._schema.arguments, args, strict=False)} | kwargs


def aliased_arguments(op: OpOverload) -> set[str]:
    """The names of the arguments that `op` writes to or returns a view of."""
    return {argument.name for argument in op._schema.arguments if argument.alias_info is not None}
