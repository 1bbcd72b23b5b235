"""Adds an ATen call on lazy tensors to their record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.autograd import gradient_hooks_of
from lowtide.compat.dispatch import OpOverload, tree_leaves, tree_map
from lowtide.compat.fsdp import is_fsdp_hook
from lowtide.compat.schemas import traits_of
from lowtide.lazy import rules, sources
from lowtide.lazy.calls import Call, Ref, Watch, meta_like
from lowtide.lazy.foresight import foreseen, on_meta_tensors
from lowtide.lazy.memory import Memory, records_of
from lowtide.origins import Line, users_line

aten = torch.ops.aten

_COPIES = (aten._to_copy.default, aten.clone.default)
# The line of a call that a graph makes for the user, whose frame is not on the stack.
graph_line: ContextVar[Line | None] = ContextVar("graph_line", default=None)

Wrap = Callable[[Ref, Memory], Tensor]


def memory_of(leaf: Any) -> Memory | None:
    """None unless `leaf` is a lazy tensor that waits."""
    memory = getattr(leaf, "_lazy_memory", None) if isinstance(leaf, Tensor) else None
    return memory if memory and memory.is_waiting else None


def ref_of(tensor: Any) -> Ref:
    """How a call that is being recorded refers to a lazy tensor that waits."""
    watch: Watch = tensor._lazy_watch
    ref = tensor._lazy_memory.refs[watch]
    # As after `requires_grad_()` or a hand-written function, autograd may know more about it than the record does.
    is_hooked = not all(map(is_fsdp_hook, gradient_hooks_of(tensor)))
    if torch.is_grad_enabled() and tensor.requires_grad:
        watch.is_asked_for |= tensor.is_leaf or not ref.call.is_differentiable or is_hooked
    return Ref(ref.call, ref.index, tensor.requires_grad, watch)


def like_of(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return ref_of(leaf).like if memory_of(leaf) else meta_like(leaf)


def current_line() -> Line | None:
    return graph_line.get() or users_line()


def viewed(op: OpOverload, args: Any, kwargs: dict[str, Any], wrap: Wrap) -> Any:
    memory = memory_of(args[0])
    if memory is None or any(isinstance(leaf, Tensor) for leaf in tree_leaves((args[1:], kwargs))):
        raise rules.Unrecordable(op.overloadpacket.__name__)
    result = on_meta_tensors(op, tree_map(like_of, args), kwargs)
    refs = iter(_results(_call(op, args, kwargs, tree_leaves(result), [memory])))
    with torch.inference_mode(args[0].is_inference()):
        return tree_map(lambda _: wrap(next(refs), memory), result)


def recorded(op: OpOverload, args: Any, kwargs: dict[str, Any], wrap: Wrap, *, is_users_call: bool) -> Any:
    """Only a user's call can have small results, because they are computed when it returns."""
    name, is_write = op.overloadpacket.__name__, bool(traits_of(op).written)
    if not rules.can_wait(op):
        raise rules.Unrecordable(name)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    memories = [memory for tensor in tensors if (memory := memory_of(tensor))]
    records, device = records_of(memories), memories[0].device
    if kwargs.get("device") not in (None, device) or kwargs.get("pin_memory"):
        raise rules.Unrecordable("a copy to another device")
    if any(x.device != device and x.ndim and not (op is aten.index.Tensor and x.is_cpu) for x in tensors):
        raise rules.Unrecordable(name)
    kwargs = {key: each for key, each in kwargs.items() if key != "device"}
    rules.check_room(name, memories, [tensor for tensor in tensors if not memory_of(tensor)])
    result = foreseen(op, tree_map(like_of, args), tree_map(like_of, kwargs), device)
    likes = tree_leaves(result)
    may_raise = rules.may_raise(op, args, kwargs, likes)
    is_small = may_raise or rules.is_small(likes, records)
    if not is_users_call and (is_small or op not in _COPIES):
        raise rules.Unrecordable(f"{name}, in a backward, a checkpoint or a hand-written autograd function")
    records[0].calls += 1
    if is_write:
        target = memory_of(args[0])
        if target is None or (may_raise and not target.is_small):
            raise rules.Unrecordable(name)
        rules.check_write(name, args[0], target, memories[1:])
        target.last_write = _call(op, args, kwargs, [], memories)
        target.requires_grad |= target.last_write.is_differentiable
        target.join(records)
        return args[0]
    refs = iter(_results(_call(op, args, kwargs, likes, memories)))
    return tree_map(lambda _: wrap(ref := next(refs), Memory(ref, records, is_small=is_small)), result)


def _call(op: OpOverload, args: Any, kwargs: Any, likes: Sequence[Tensor], memories: Sequence[Memory]) -> Call:
    is_trained = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves((args, kwargs)))
    is_differentiable = is_trained and torch.is_grad_enabled() and op is not aten.detach.default
    after = [memory.last_write for memory in memories if memory.last_write]
    args, kwargs = tree_map(_operand, (args, kwargs))
    return Call(op, likes, args, kwargs, after, current_line(), is_differentiable)


def _operand(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return ref_of(leaf) if memory_of(leaf) else sources.copied(leaf).ref


def _results(call: Call) -> list[Ref]:
    return [Ref(call, at, call.is_differentiable and like.is_floating_point()) for at, like in enumerate(call.results)]
