"""A captured graph as eager would run it, op by op, and the memory that it then needs."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from lowtide.compat.caches import is_checkpoint
from lowtide.compat.dataless import in_new_fake_mode
from lowtide.compat.dispatch import TorchDispatchMode, tree_leaves
from lowtide.compat.symbolic import expression_of, undisturbed
from lowtide.graph.sizes import Sizes, concrete, evaluate
from lowtide.runtime.storages import storage_of


class EagerNeed(NamedTuple):
    """Bytes above the inputs: forward's peak, what is left after it, backward's peak, and what is left after that."""

    forward: int
    saved: int
    backward: int
    gradients: int


class InEager:
    """Make it under the modes that Dynamo's graph was captured in."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._grad_is_enabled = module, torch.is_grad_enabled()
        self._casts = {x: torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        with torch.set_grad_enabled(self._grad_is_enabled), ExitStack() as stack:
            for device, dtype in self._casts.items():
                stack.enter_context(torch.autocast(device, dtype))
            return list(_Checkpointing(self._module).run(*inputs, enable_io_processing=False))

    def need(self, sizes: Sizes) -> EagerNeed | None:
        """It runs on fake tensors, whose bytes are counted. None if it cannot run without data."""
        examples = [node.meta.get("example_value") for node in self._module.graph.find_nodes(op="placeholder")]
        try:
            with undisturbed(), in_new_fake_mode(), torch.autograd.set_multithreading_enabled(False):
                return _counted(self, [_like(example, sizes) for example in examples])
        except Exception:
            return None


def _counted(graph: InEager, inputs: list[Any]) -> EagerNeed:
    with _Counting(inputs) as bytes_:
        outputs = graph.run(inputs)
        forward, saved = bytes_.peak, bytes_.live
        trained = [each for each in outputs if isinstance(each, Tensor) and each.grad_fn]
        if not (losses := [each for each in trained if each.numel() == 1] or trained):
            return EagerNeed(forward, 0, 0, 0)
        bytes_.peak = saved
        torch.autograd.backward(losses, [torch.empty_like(loss) for loss in losses])
        del outputs, trained, losses
        return EagerNeed(forward, saved, bytes_.peak, bytes_.live)


def _like(example: Any, sizes: Sizes) -> Any:
    if not isinstance(example, Tensor):
        return evaluate(expression_of(example), sizes) if isinstance(example, torch.SymInt) else example
    shape, stride = (concrete(tuple(map(expression_of, each)), sizes) for each in (example.shape, example.stride()))
    tensor = torch.empty_strided(shape, stride, dtype=example.dtype, device=example.device)
    return tensor.requires_grad_(example.requires_grad)


class _Checkpointing(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if is_checkpoint(target):
            return checkpoint(*args, use_reentrant=False, preserve_rng_state=False)
        return super().call_function(target, args, kwargs)


class _Counting(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._known = weakref.WeakSet(storage_of(each) for each in inputs if isinstance(each, Tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **kwargs or {})
        for storage in (storage_of(each) for each in tree_leaves(results) if isinstance(each, Tensor)):
            if storage not in self._known:
                self._known.add(storage)
                self._add(nbytes := int(storage.nbytes()))
                weakref.finalize(storage, self._add, -nbytes)
        return results

    def _add(self, nbytes: int) -> None:
        self.live += nbytes
        self.peak = max(self.peak, self.live)
