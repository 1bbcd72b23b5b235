"""Keeps slow arithmetic on single numbers out of a GPU's wide kernels.

Inductor computes a number where it is read, so every thread of Adam's kernel would take two float64 powers. Most cards
do float64 at a 64th of float32's rate.
"""

from __future__ import annotations

import torch
from torch import Tensor, fx

aten = torch.ops.aten

_SLOW = {aten.pow, aten.exp, aten.expm1, aten.log, aten.log1p, aten.sin, aten.cos}


def store_slow_scalars(module: fx.GraphModule) -> None:
    """Give a buffer to each number that comes of a slow float64 op, and that a wider op reads."""
    from torch._inductor import test_operators  # noqa: F401  (it defines the one op that asks for a buffer)

    slow: set[fx.Node] = set()
    for node in filter(_is_scalar, list(module.graph.nodes)):
        is_slow = getattr(node.target, "overloadpacket", None) in _SLOW and node.meta["val"].dtype is torch.float64
        if is_slow or not slow.isdisjoint(node.all_input_nodes):
            slow.add(node)
            wide = [user for user in node.users if user.op == "call_function" and not _is_scalar(user)]
            if wide:
                _store(node, wide)


def _store(node: fx.Node, readers: list[fx.Node]) -> None:
    with node.graph.inserting_after(node):
        stored = node.graph.call_function(torch.ops._inductor_test.realize.default, (node,))
    stored.meta["val"] = node.meta["val"].clone()
    for reader in readers:
        reader.replace_input_with(node, stored)


def _is_scalar(node: fx.Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and value.dim() == 0
