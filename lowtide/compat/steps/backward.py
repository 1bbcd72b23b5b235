"""`backward()` inside a graph becomes `autograd.grad` on fake tensors, which have none of the real ones' hooks."""

from __future__ import annotations

from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, TensorVariable, VariableTracker

from lowtide.compat.steps.intercept import end_graph, intercepts

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


@intercepts(TensorVariable, "method_backward")
def _backward(trace: Any, loss: Any, tx: Any, *args: Any, **kwargs: Any) -> VariableTracker:
    for argument in tx.output.graphargs:
        if not argument.is_tensor or not getattr(argument.example, "requires_grad", False):
            continue
        for name in _HOOKS:
            hooks = getattr(argument.example, name)
            if hooks:
                end_graph(
                    "backward() would skip a gradient hook",
                    "Remove the hook, or do its work on `.grad` after backward(), to get one graph.",
                )
            check = GuardBuilder.NONE_MATCH if hooks is None else GuardBuilder.SEQUENCE_LENGTH
            install_guard(AttrSource(argument.source, name).make_guard(check))
    # Dynamo is about to note on each dropped gradient where it came from, and all its `None`s are one object.
    for changes in tx.output.side_effects.store_attr_mutations.values():
        if isinstance(changes.get("grad"), ConstantVariable):
            changes["grad"] = ConstantVariable(None)
    return trace(loss, tx, *args, **kwargs)
