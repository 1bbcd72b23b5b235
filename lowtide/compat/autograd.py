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


def current_backward() -> int:
    """A number that no other backward has."""
    return torch._C._current_graph_task_id()


def is_differentiated_as_usual() -> bool:
    """False in a custom function's forward, a checkpoint or a transform, each of which has its own idea of backward."""
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return not (is_in_function or has_saved_tensor_hooks() or is_transformed())


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def gradient_hooks_of(tensor: Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def has_hooks_on_grad(tensor: Tensor) -> bool:
    """Those that run once `.grad` is there, such as an optimizer's in backward."""
    return bool(tensor._post_accumulate_grad_hooks)


def forward_hooks_of(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def release_saved_tensors(ctx: Any) -> None:
    """Let go of them now, unless the graph is kept, so that each is freed at its last use."""
    ctx.maybe_clear_saved_tensors()


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def version_of(tensor: Tensor) -> int:
    return tensor._version


def watcher_of(tensor: Tensor) -> Tensor:
    """An empty tensor whose version is always `tensor`'s. It does not keep `tensor`'s memory alive."""
    watcher = tensor.detach()
    watcher.data = tensor.new_empty(0)
    return watcher


def watcher_of_subclass(tensor: Tensor) -> Tensor:
    """The same for a subclass that wraps other tensors. Past its dispatch, it has no memory."""
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        return tensor.detach()


def has_other_holders(tensor: Tensor) -> bool:
    """Whether another tensor shares its memory, such as one that a backward has saved."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and `storage`


def can_be_called_early(node: Any) -> bool:
    """Whether this backward will add to an existing `.grad` through `node`, and nobody can tell who calls it."""
    leaf = getattr(node, "variable", None)
    if leaf is None or leaf._backward_hooks or leaf._post_accumulate_grad_hooks:
        return False
    if type(total := leaf.grad) is not Tensor or total.is_sparse or has_python_hooks(node):
        return False
    return will_run(node)


def will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # the leaf is an input of `autograd.grad`
        return False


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
