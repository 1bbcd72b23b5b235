"""Whether somebody can see or change a tensor's gradient, which autograd has no way to ask."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import _engine_run_backward

from lowtide.compat.fsdp import is_fsdp_hook

_KEY = "lowtide watch"


class Watch:
    """For a tensor that has a history. It keeps nothing alive, and still knows of hooks once the tensor is gone."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.has_node_hooks = weakref.ref(tensor), False
        self.hooks: Callable[[], Any] = lambda: None
        node: Any = tensor.grad_fn
        node.metadata[_KEY] = self
        if _KEY in vars(type(node)):
            return
        # This node will not report a hook, so give it the table now. Hooks would then stay with it even if they are
        # registered after a write to the tensor, which is why it is not done for every node.
        if tensor._backward_hooks is None:
            tensor._backward_hooks = OrderedDict()
            node._register_hook_dict(tensor)
        self.hooks = weakref.ref(tensor._backward_hooks)

    @property
    def is_on(self) -> bool:
        tensor, hooks = self.tensor(), self.hooks() or {}
        is_retained = tensor is not None and tensor.retains_grad
        return is_retained or self.has_node_hooks or not all(map(is_fsdp_hook, hooks.values()))


def reporting_hooks(function: Any) -> Any:
    """Decorates an autograd function, so that its nodes tell their `Watch` of each hook."""

    @torch.compiler.disable
    def register_table(node: Any, tensor: Tensor) -> Any:
        node.metadata[_KEY].hooks = weakref.ref(tensor._backward_hooks)
        return BackwardCFunction._register_hook_dict(node, tensor)

    def reporting(name: str) -> Callable[..., Any]:
        @torch.compiler.disable
        def register(node: Any, hook: Any) -> Any:
            node.metadata[_KEY].has_node_hooks = True
            return getattr(BackwardCFunction, name)(node, hook)

        return register

    kind = function._backward_cls
    kind._register_hook_dict = register_table
    kind.register_hook, kind.register_prehook = reporting("register_hook"), reporting("register_prehook")
    setattr(kind, _KEY, True)
    return function


def watches_asked_for() -> set[Watch]:
    """Those of the `inputs` of each backward that is running. A GPU's was called in another thread than this."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    calls = [frame.f_locals["args"] for frame in frames if frame.f_code is _engine_run_backward.__code__]
    inputs = [each for _, _, _, asked, *_ in calls for each in asked]
    nodes: list[Any] = [each.grad_fn if isinstance(each, Tensor) else each.node for each in inputs]
    return {node.metadata[_KEY] for node in nodes if node is not None and _KEY in node.metadata}


def when_backward_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
