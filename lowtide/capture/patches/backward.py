"""`backward()` inside a graph becomes `autograd.grad` on fake tensors. Where that would differ, the graph ends."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import torch
from torch import nn
from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, TensorVariable, VariableTracker
from torch._dynamo.variables import torch as torch_variables

from lowtide.capture.patches.intercept import Arguments, Keywords, Reach, end_graph, intercepts
from lowtide.capture.patches.old_gradients import accumulating
from lowtide.compat.autograd import has_python_hooks
from lowtide.compat.dynamo import leave_frame_alone
from lowtide.compat.unwrapping import is_wrapper

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


@intercepts(TensorVariable, "call_method", Reach.BACKWARD)
def _backward(call: Any, tensor: Any, tx: Any, name: str, args: Arguments, kwargs: Keywords) -> VariableTracker:
    if name != "backward" or not config.trace_autograd_ops:
        return call(tensor, tx, name, args, kwargs)
    for argument in tx.output.graphargs:
        if argument.is_tensor and getattr(argument.example, "requires_grad", False):
            _require_plain_leaf(argument.example, argument.source)
    # Dynamo is about to record each pending gradient as living at `p.grad`, which affects everything that shares its
    # variable. All of Dynamo's `None`s share one. So give each gradient a variable of its own.
    for variable, changes in tx.output.side_effects.store_attr_mutations.items():
        if isinstance(variable, TensorVariable) and "grad" in changes:
            pending = changes["grad"].realize()
            changes["grad"] = ConstantVariable(None) if isinstance(pending, ConstantVariable) else copy.copy(pending)
    with accumulating(tx.output):
        result = call(tensor, tx, name, args, kwargs)
    for node in tx.output.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        if any(gradient is not None and gradient.is_sparse for gradient in node.meta["example_value"]):
            end_graph("backward() makes a sparse gradient", "Use dense gradients to get one graph.")
    return result


@intercepts(TensorVariable, "_method_register_hook", Reach.BACKWARD)
def _register_hook(*_: Any, **__: Any) -> NoReturn:
    """Traced, a hook would read its variables before backward, outlast its `remove()`, or miss a `backward()`."""
    leave_frame_alone(torch.Tensor.register_hook)  # Dynamo would warn of the builtin in it
    end_graph("a gradient hook is registered", "Register it outside, or use a custom autograd.Function.")


@intercepts(torch_variables, "_collect_tensors_with_sources", Reach.BACKWARD, mended_in=(2, 13))
def _collect_subclasses(collect: Any, variable: Any) -> list[tuple[Any, str | None]]:
    """torch 2.11 asserts that whatever is differentiated is a plain tensor, which a DTensor is not."""
    if isinstance(variable, TensorVariable) and is_wrapper(fake := variable.as_proxy().node.meta["example_value"]):
        return [(fake, variable.source.name if variable.source else None)]
    return collect(variable)


def _require_plain_leaf(tensor: Any, source: Any) -> None:
    if not tensor.is_leaf:  # if the graph also has no leaf, Dynamo would silently skip the backward
        end_graph("backward() goes on into code before this graph", "Remove the graph break before it.")
    if not isinstance(tensor, nn.Parameter):
        install_guard(AttrSource(source, "grad_fn").make_guard(GuardBuilder.NONE_MATCH))
    if has_python_hooks(torch.autograd.graph.get_gradient_edge(tensor).node):
        end_graph("backward() would skip a gradient hook", "Do the hook's work on `.grad` after backward().")
    for name in _HOOKS:
        if hooks := getattr(tensor, name):
            end_graph("backward() would skip a gradient hook", "Do the hook's work on `.grad` after backward().")
        check = GuardBuilder.NONE_MATCH if hooks is None else GuardBuilder.SEQUENCE_LENGTH
        install_guard(AttrSource(source, name).make_guard(check))
