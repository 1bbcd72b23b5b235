"""What Dynamo makes of a custom `autograd.Function`: one call that is given a forward graph and a backward graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._functorch.autograd_function import autograd_function_apply
from torch.autograd.function import once_differentiable

_ONCE = "lowtide_once_differentiable"


def is_custom_function(target: Any) -> bool:
    return target is autograd_function_apply


def let_backwards_be_differentiated(module: fx.GraphModule) -> None:
    for owner in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for call in owner.graph.find_nodes(op="call_function", target=autograd_function_apply):
            backward: Any = owner.get_submodule(call.args[1].target)
            drop_grad_switches(backward.graph)
            if any(_ONCE in node.meta for node in backward.graph.nodes):
                forward: Any = owner.get_submodule(call.args[0].target)
                _refuse_second_derivative(backward.graph, saved=len(forward.graph.output_node().args[0][1]))
            backward.recompile()


def note_if_once_differentiable(backward: Any, graph: fx.Graph) -> None:
    """`graph` was traced from the function `backward` without gradients, which hides that decorator's error."""
    if getattr(backward, "__code__", None) is once_differentiable(print).__code__:
        for node in graph.nodes:
            node.meta[_ONCE] = True


def may_differentiate_once_too_often(module: fx.GraphModule) -> bool:
    """Only `backward()` raises for that, and Dynamo has made it a call of `autograd.grad`."""
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    is_marked = any(_ONCE in node.meta for graph in graphs for node in graph.nodes)
    return is_marked and any(node.kwargs.get("create_graph") for node in module.graph.nodes)


def _refuse_second_derivative(backward: fx.Graph, saved: int) -> None:
    inputs, output = backward.find_nodes(op="placeholder"), backward.output_node()
    with backward.inserting_before(output):
        for gradient in output.all_input_nodes:
            last = backward.call_function(last_derivative, (gradient, *inputs[: len(inputs) - saved]))
            last.meta = dict(gradient.meta)
            output.replace_input_with(gradient, last)


def last_derivative(gradient: torch.Tensor, *tangents: Any) -> torch.Tensor:
    return once_differentiable(lambda *_: gradient)(None, *tangents)


def drop_grad_switches(backward: fx.Graph) -> None:
    """Dynamo switches gradients off around a backward graph, so a second derivative would silently be zero.

    Without those two switches, it runs in the mode that autograd has set.
    """
    switches = backward.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if switches and switches[-1].args[0] is True:  # a context inside it restores False, or what a node has read
        backward.erase_node(switches[0])
        backward.erase_node(switches[-1])
