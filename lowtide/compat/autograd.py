"""Questions for the autograd engine while it runs a backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def graph_is_kept() -> bool:
    """Whether this backward was called with `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def release_saved_tensors(ctx: Any) -> None:
    """Let go of them now, unless the graph is kept, so that each is freed at its last use."""
    ctx.maybe_clear_saved_tensors()


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def existing_gradient(node: Any) -> Tensor | None:
    """The `.grad` that this backward will add to through `node`, if nobody can tell who does the adding."""
    leaf = getattr(node, "variable", None)
    if leaf is None or leaf.grad is None or leaf._backward_hooks or leaf._post_accumulate_grad_hooks:
        return None
    if has_python_hooks(node):
        return None
    try:
        return leaf.grad if torch._C._will_engine_execute_node(node) else None
    except RuntimeError:  # the leaf is an input of `autograd.grad`
        return None


def has_python_hooks(node: Any) -> bool:
    """Horovod, DeepSpeed and Megatron reduce gradients from hooks on the nodes that add to `.grad`.

    A node does not list its hooks, but the handle of a new one leads to the table that they all share.
    """
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def without_autocast() -> Any:
    return torch._C._DisableAutocast()
