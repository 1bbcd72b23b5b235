"""Questions for the autograd engine while it runs a backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from graphlib import TopologicalSorter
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


def replace_saved_tensors(ctx: Any, make: Callable[[], Tensor | None]) -> None:
    """Let go of them even if the graph is kept, and call `make` for each later. What a hook has packed stays."""
    for saved in ctx._raw_saved_tensors:
        if saved is not None and saved.unpack_hook is None and saved.data is not None:
            saved.register_hooks(lambda _: None, lambda _: make())


def base_of(view: Any) -> Tensor:
    return view._base


def view_again(view: Tensor, base: Tensor) -> Tensor:
    """The same view of `base`, which is laid out as its own."""
    return view._view_func_unsafe(base)  # the check in `_view_func` would compute a lazy output


def keeping_versions(tensors: Iterable[Tensor]) -> Any:
    """Autograd does not notice the writes to them inside this context."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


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


def can_be_called_early(node: Any, kinds: tuple[type, ...]) -> bool:
    """Whether this backward will add to a `.grad` of these `kinds` through `node`, and nobody can tell who calls it."""
    leaf = getattr(node, "variable", None)
    if leaf is None or leaf._backward_hooks or leaf._post_accumulate_grad_hooks:
        return False
    if type(total := leaf.grad) not in kinds or total.is_sparse or has_python_hooks(node):
        return False
    return will_run(node)


def will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # the leaf is an input of `autograd.grad`
        return False


def is_wanted(node: Any) -> bool:
    """Whether this backward has a use for a gradient that is sent to `node`."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # the leaf is an input of `autograd.grad`
        return True


def has_python_hooks(node: Any) -> bool:
    """Horovod, DeepSpeed and Megatron reduce gradients from hooks on the nodes that add to `.grad`.

    A node does not list its hooks, but the handle of a new one leads to the table that they all share.
    """
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def nodes_behind(tensors: Iterable[Tensor]) -> dict[Any, list[tuple[Any, int]]]:
    """Each with its edges."""
    edges: dict[Any, list[tuple[Any, int]]] = {}
    pending: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
    while pending:
        if (node := pending.pop()) not in edges:
            edges[node] = [edge for edge in node.next_functions if edge[0] is not None]
            pending += (following for following, _ in edges[node])
    return edges


def nearest_before(tensors: Mapping[int, Tensor]) -> dict[int, list[int]]:
    """For each, those of them that its gradient reaches first. They come before it in the result."""
    numbers = {(tensor.grad_fn, tensor.output_nr): index for index, tensor in tensors.items()}
    edges, nearest = nodes_behind(tensors.values()), dict[Any, set[int]]()
    for node in TopologicalSorter({node: [edge[0] for edge in own] for node, own in edges.items()}).static_order():
        nearest[node] = set().union(*({numbers[edge]} if edge in numbers else nearest[edge[0]] for edge in edges[node]))
    found = {index: sorted(nearest[tensor.grad_fn]) for index, tensor in tensors.items()}
    return {index: found[index] for index in TopologicalSorter(found).static_order()}


def function_of(node: Any) -> type | None:
    """The `autograd.Function` that made it, if one did."""
    return getattr(node, "_forward_cls", None)


def unpacks_with_a_hook(node: Any) -> bool:
    kind: Any = type(node)
    found = (getattr(node, name) for name in _names_of_saved(kind))
    return any(saved.unpack_hook for each in found for saved in (each if isinstance(each, tuple) else (each,)))


@cache
def _names_of_saved(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


@contextmanager
def with_autograd_kernels() -> Iterator[None]:
    """The kernel of a custom op runs below autograd. In here, its own calls are recorded again."""
    keys = torch._C.DispatchKey
    with ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield
