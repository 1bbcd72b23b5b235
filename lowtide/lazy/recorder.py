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
from lowtide.compat.schemas import argument_names, traits_of
from lowtide.compat.subclass import base_of
from lowtide.lazy import rules, sources
from lowtide.lazy.calls import Call, Ref, Watch, meta_like
from lowtide.lazy.foresight import foreseen, on_meta_tensors
from lowtide.lazy.forms import as_repeated, divisible_form, is_constant
from lowtide.lazy.gradients import is_forked
from lowtide.lazy.memory import Memory, Record, records_of
from lowtide.lazy.unseen import note_wide_operands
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
        has_history = ref.call.is_differentiable or (not ref.call.is_view and tensor._lazy_memory.requires_grad)
        # Asking a view whose base has been written to would make its node again, which fails below autograd.
        is_leaf = base_of(tensor) is None and tensor.is_leaf
        watch.is_asked_for |= is_leaf or not has_history or is_hooked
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
    refs = iter(_results(_call(op, args, kwargs, tree_leaves(result), [])))
    with torch.inference_mode(args[0].is_inference()):
        return tree_map(lambda _: wrap(next(refs), memory), result)


def recorded(op: OpOverload, args: Any, kwargs: dict[str, Any], wrap: Wrap, *, is_users_call: bool) -> Any:
    """Only a user's call can have small results, because they are computed when it returns."""
    name = op.overloadpacket.__name__
    if not rules.can_wait(op):
        raise rules.Unrecordable(name)
    op, args = divisible_form(op, args)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    memories = [memory for tensor in tensors if (memory := memory_of(tensor))]
    records, plain = records_of(memories), [tensor for tensor in tensors if not memory_of(tensor)]
    kwargs = _checked_keywords(op, tensors, kwargs, records[0].device)
    rules.check_room(name, memories, plain)
    result = foreseen(op, tree_map(like_of, args), tree_map(like_of, kwargs), records[0].device)
    likes = tree_leaves(result)
    may_raise = rules.may_raise(op, args, kwargs)
    is_small = may_raise or rules.is_small(likes, records)
    if not is_users_call and (is_small or op not in _COPIES):
        raise rules.Unrecordable(f"{name}, in a backward, a checkpoint or a hand-written autograd function")
    records[0].calls += 1
    if traits_of(op).written:
        target = memory_of(args[0])
        if target is None or (may_raise and not target.is_small):
            raise rules.Unrecordable(name)
        if op is aten.copy_.default and _ends_an_augmented_assignment(*args[:2]):
            return args[0]
        rules.check_write(name, args[0], target, memories[1:])
        _write(op, args, kwargs, target, tensors[1:])
        target.join(records)
        result = args[0]
    else:
        refs = iter(_results(_call(op, args, kwargs, likes, _writes_before(tensors))))
        result = tree_map(lambda _: wrap(ref := next(refs), Memory(ref, records, is_small=is_small)), result)
    note_wide_operands(plain, records)
    return result


def made(op: OpOverload, args: Any, kwargs: dict[str, Any], wrap: Wrap, beside: Sequence[Record]) -> Any:
    """A wide result that reads no lazy tensor, such as a smoothed target. It starts a record like those `beside`."""
    name, device = op.overloadpacket.__name__, beside[0].device
    if traits_of(op).written or not (rules.can_wait(op) or is_constant(op)):
        raise rules.Unrecordable(name)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    rules.check_ordinary(name, tensors)
    on_meta = tree_map(like_of, kwargs) | ({"device": "meta"} if "device" in argument_names(op) else {})
    like = on_meta_tensors(op, tree_map(like_of, args), on_meta)
    if not isinstance(like, Tensor) or rules.is_small([like], beside) or kwargs.get("pin_memory"):
        raise rules.Unrecordable(name)
    if (repeated := as_repeated(op, args, kwargs, like)) is not None:
        op, args, kwargs = aten.clone.default, (repeated,), {"memory_format": torch.contiguous_format}
        tensors = [repeated]
    if all(tensor.device != device for tensor in tensors) or not rules.can_wait(op) or any(map(memory_of, tensors)):
        raise rules.Unrecordable(name)
    kwargs = _checked_keywords(op, tensors, kwargs, device)
    like = foreseen(op, tree_map(like_of, args), tree_map(like_of, kwargs), device)
    if rules.may_raise(op, args, kwargs):
        raise rules.Unrecordable(name)
    note_wide_operands(tensors, beside)
    (ref,) = _results(_call(op, args, kwargs, [like], []))
    return wrap(ref, Memory(ref, [Record(beside[0].site, like, device)]))


def _checked_keywords(
    op: OpOverload, tensors: Sequence[Tensor], kwargs: dict[str, Any], device: torch.device
) -> dict[str, Any]:
    """A record stays on its device, so its calls name none."""
    if kwargs.get("device") not in (None, device) or kwargs.get("pin_memory"):
        raise rules.Unrecordable("a copy to another device")
    if any(x.device != device and x.ndim and not (op is aten.index.Tensor and x.is_cpu) for x in tensors):
        raise rules.Unrecordable(op.overloadpacket.__name__)
    return {key: each for key, each in kwargs.items() if key != "device"}


def _ends_an_augmented_assignment(target: Tensor, value: Tensor) -> bool:
    """After `scores[i] *= 2` has written to a view, Python copies that view onto itself."""
    memory = memory_of(target)
    if memory is None or memory_of(value) is not memory or target.requires_grad != value.requires_grad:
        return False
    places = [(x.dtype, x.shape, x.stride(), x.storage_offset()) for x in (target, value)]
    written = [write.operands[0].watch for write in memory.writes_before(ref_of(value))]
    return places[0] == places[1] and ref_of(value).watch in written


def _write(op: OpOverload, args: Any, kwargs: Any, target: Memory, others: Sequence[Tensor]) -> None:
    # In eager, a weight that is written to one row gets a gradient of zeros from a reader of another.
    reaches_all_rows = torch.is_grad_enabled() and any(x.requires_grad and not is_forked(x) for x in others)
    rows = None if reaches_all_rows else ref_of(args[0])
    target.note_write(_call(op, args, kwargs, [], [*target.writes_before(rows), *_writes_before(others)]), rows)


def _writes_before(tensors: Sequence[Tensor]) -> list[Call]:
    return [write for x in tensors if (memory := memory_of(x)) for write in memory.writes_before(ref_of(x))]


def _call(op: OpOverload, args: Any, kwargs: Any, likes: Sequence[Tensor], after: Sequence[Call]) -> Call:
    is_trained = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves((args, kwargs)))
    is_differentiable = is_trained and torch.is_grad_enabled() and op is not aten.detach.default and not is_constant(op)
    args, kwargs = tree_map(_operand, (args, kwargs))
    return Call(op, likes, args, kwargs, after, current_line(), is_differentiable)


def _operand(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return ref_of(leaf) if memory_of(leaf) else sources.kept(leaf).ref


def _results(call: Call) -> list[Ref]:
    return [Ref(call, at, call.is_differentiable and like.is_floating_point()) for at, like in enumerate(call.results)]
