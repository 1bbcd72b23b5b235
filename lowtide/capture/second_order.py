"""Detects the one kind of graph that Dynamo itself captures wrongly.

Dynamo traces the backward of a custom `autograd.Function` without gradients. Under `create_graph=True` the second
derivative through it is then silently zero, however the graph is run.
"""

from __future__ import annotations

from types import CodeType

from torch import fx

from lowtide.compat.dynamo import code_being_traced, is_custom_function
from lowtide.errors import LowtideError

REASON = "a custom autograd.Function cannot be traced under create_graph=True"


class SecondOrderError(LowtideError):
    """`code` is that of the frame, which has not begun to run."""

    def __init__(self, code: CodeType | None = None) -> None:
        super().__init__(f"{REASON}. Write it with plain operators, or leave this function uncompiled.")
        self.code = code


def require_exact_second_order(module: fx.GraphModule) -> None:
    nodes = module.graph.nodes
    if any(map(is_custom_function, nodes)) and any(node.kwargs.get("create_graph") for node in nodes):
        raise SecondOrderError(code_being_traced())
