"""The two ways in which a record starts: at a head that leaves its graph, and at an output that a plan has deferred."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.dispatch import OpOverload, TorchDispatchMode, tree_leaves, tree_map
from lowtide.compat.subclass import base_of, composite_kernel
from lowtide.graph.ir import Graph, Value, map_leaves
from lowtide.graph.ops import Kind, info_of
from lowtide.graph.sizes import Sizes, concrete, evaluate, is_symbolic
from lowtide.lazy import sources
from lowtide.lazy.calls import Call, Ref, Source, meta_like
from lowtide.lazy.memory import Memory, Record
from lowtide.lazy.programs import Site
from lowtide.lazy.recorder import current_line
from lowtide.lazy.tensor import LazyTensor, as_users_call
from lowtide.patching import Need, install_patches
from lowtide.policy import policy

aten = torch.ops.aten


def is_product(op: Any) -> bool:
    record = info_of(op)
    return record.kind is Kind.PRODUCT and record.pure


def is_worth_recording(nbytes: int, copied: int) -> bool:
    """A record never takes more than the tensor that it stands for."""
    return nbytes >= max(copied, policy().on_demand_bytes)


def recorded_head(
    site: Site, head: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], private: Collection[Tensor]
) -> Any:
    """`head(*args, **kwargs)`, which is lazy if that takes less memory. No user can reach the `private` operands.

    Autograd sees the real operands, so it saves and checks what it does in eager.
    """
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]

    def watched(*args: Any, **kwargs: Any) -> Any:
        with _WaitingAtTheProduct(site, operands, private):
            return head(*args, **kwargs)

    return as_users_call(watched, args, kwargs)


class _WaitingAtTheProduct(TorchDispatchMode):
    def __init__(self, site: Site, operands: Sequence[Tensor], private: Collection[Tensor]) -> None:
        super().__init__()
        self._site = site
        self._private = {each.untyped_storage() for each in private}
        self._weights = [each for each in operands if isinstance(each, nn.Parameter)]
        self._reachable = {each.untyped_storage() for each in operands} - self._private

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kernel := composite_kernel(func):
            with self:
                return kernel(*args, **kwargs)
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not is_product(func) or any(isinstance(operand, LazyTensor) for operand in operands):
            return func(*args, **kwargs)
        like = func(*tree_map(lambda x: meta_like(x) if isinstance(x, Tensor) else x, args), **kwargs)
        copied = sum(sources.without_repeats(x).nbytes for x in operands if x.untyped_storage() not in self._private)
        if not is_worth_recording(like.nbytes, copied):
            return func(*args, **kwargs)
        is_trained = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
        refs = tree_map(lambda x: self._operand(x) if isinstance(x, Tensor) else x, args)
        call = Call(func, [like], refs, kwargs, (), current_line(), is_trained)
        return _first_tensor(Ref(call, 0, is_trained), self._site, operands[0].device)

    def _operand(self, operand: Tensor) -> Ref:
        """`linear` transposes its weight. A gradient for the weight itself can be added to others in place."""
        for weight in self._weights:
            if weight.ndim == 2 and base_of(operand) is weight and _is_transposed(operand, weight):
                source = sources.shared(weight)
                call = Call(aten.t.default, [source.ref.like.T], (source.ref,), {}, (), None, source.is_differentiable)
                return Ref(call, 0, call.is_differentiable)
        return self._source(operand).ref

    def _source(self, operand: Tensor) -> Source:
        storage = operand.untyped_storage()
        is_weight = any(storage is weight.untyped_storage() for weight in self._weights)
        if is_weight and sources.without_repeats(operand) is operand:
            return sources.shared(operand)
        if storage in self._reachable:
            return sources.copied(operand)
        return sources.taken(operand, is_copy=storage not in self._private)  # such as autocast's


def _is_transposed(view: Tensor, matrix: Tensor) -> bool:
    is_all = view.storage_offset() == matrix.storage_offset() and view.requires_grad == matrix.requires_grad
    return is_all and (view.shape, view.stride()) == (matrix.shape[::-1], matrix.stride()[::-1])


def deferred_output(site: Site, recipe: Graph, operands: list[Any], sizes: Sizes) -> list[Tensor]:
    """A lazy tensor for the result of `recipe`. `defer_output` has copied the operands that the user can reach."""
    refs = {value: _taken(operand) for value, operand in zip(recipe.inputs, operands, strict=True)}
    operands.clear()

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return refs[leaf]
        return evaluate(leaf, sizes) if is_symbolic(leaf) else leaf

    for op in recipe.ops:
        args, kwargs = map_leaves((op.args, dict(op.kwargs)), argument)
        likes = _views(op.target, args, kwargs) if op.is_view else [_like(value, sizes) for value in op.values]
        call = Call(op.target, likes, args, kwargs)
        results = op.results if op.is_view else op.values
        refs |= {value: Ref(call, index) for index, value in enumerate(results) if value}
    (result,) = recipe.outputs
    return [_first_tensor(refs[result], site, result.device)]


def deferred_call(site: Site, function: Callable[..., Tensor], operands: Sequence[Tensor], result: Value) -> Tensor:
    """The same for a function that lowtide cannot see into, so that any reader computes its result whole."""
    call = Call(function, [_like(result, {})], list(map(_taken, operands)))
    tensor = _first_tensor(Ref(call), site, result.device)
    assert tensor._lazy_memory
    tensor._lazy_memory.records[0].runs_left = 0
    return tensor


def _taken(operand: Tensor) -> Ref:
    return sources.taken(operand.detach(), is_copy=True).ref


def _views(op: OpOverload, args: Any, kwargs: Any) -> list[Tensor]:
    args, kwargs = tree_map(lambda x: x.like if isinstance(x, Ref) else x, (args, kwargs))
    return tree_leaves(op(*args, **kwargs))


def _like(value: Value, sizes: Sizes) -> Tensor:
    shape, stride = concrete(value.shape, sizes), concrete(value.stride, sizes)
    return torch.empty_strided(shape, stride, dtype=value.dtype, device="meta")


def _first_tensor(ref: Ref, site: Site, device: torch.device) -> LazyTensor:
    install_patches(Need.LAZY_OUTPUTS)
    return LazyTensor(ref, Memory(ref, [Record(site, ref.like, device)]))
