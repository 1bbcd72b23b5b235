"""What Dynamo makes of a custom `autograd.Function`: one call that is given a forward graph and a backward graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._functorch.autograd_function import autograd_function_apply


def is_custom_function(target: Any) -> bool:
    return target is autograd_function_apply


def let_backwards_be_differentiated(module: fx.GraphModule) -> None:
    for owner in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for call in owner.graph.find_nodes(op="call_function", target=autograd_function_apply):
            backward: Any = owner.get_submodule(call.args[1].target)
            drop_grad_switches(backward.graph)
            backward.recompile()


def drop_grad_switches(backward: fx.Graph) -> None:
    """Dynamo switches gradients off around a backward graph, so a second derivative would silently be zero.

    Without those two switches, it runs in the mode that autograd has set.
    """
    switches = backward.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if switches and switches[-1].args[0] is True:  # a context inside it restores False, or what a node has read
        backward.erase_node(switches[0])
        backward.erase_node(switches[-1])
