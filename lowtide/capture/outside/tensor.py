"""Tensors that record the ops that they are given. An op that cannot be recorded computes them, and runs as usual."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from lowtide.capture.origins import Line, users_line
from lowtide.capture.outside import rules
from lowtide.capture.outside.calls import Call, Ref, Watch
from lowtide.capture.outside.gradients import forked, watches_before
from lowtide.capture.outside.memory import Memory, Record, Width
from lowtide.compat.autograd import gradient_hooks_of
from lowtide.compat.dispatch import OpOverload, tree_leaves, tree_map
from lowtide.compat.schemas import traits_of
from lowtide.compat.subclass import has_own_functions, with_autograd, without_subclass_functions
from lowtide.execute.on_demand import OnDemandTensor

aten = torch.ops.aten

_GRAD_FN: Any = Tensor.grad_fn
_WATCHING = {Tensor.register_hook, Tensor.retain_grad, _GRAD_FN.__get__, torch.autograd.grad}
# The line of a call that a graph makes for the user, whose frame is not on the stack.
graph_line: ContextVar[Line | None] = ContextVar("graph_line", default=None)


class RecordedTensor(OnDemandTensor):
    _watch: Watch | None = None

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with without_subclass_functions():
            memories = [memory for leaf in tree_leaves((args, kwargs)) if (memory := _memory_of(leaf))]
            if func is aten.ones_like.default and _is(args[0], Width.SMALL):  # backward starts without the loss's value
                return func(torch.empty_like(_ref_of(args[0]).like, device=args[0].device), **kwargs)
            if memories:
                try:
                    return _recorded(func, args, kwargs, memories)
                except rules.Unrecordable as obstacle:
                    reader = str(obstacle)
                for memory in memories:
                    memory.compute(reader)
            return OnDemandTensor.__torch_dispatch__(func, types, args, kwargs)


class GuardedTensor(RecordedTensor):
    """A wide tensor, or a small one that a wide one depends on. A gradient may go past it, so it sees every call."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(has_own_functions(kind) and not issubclass(kind, cls) for kind in types):
            args, kwargs = tree_map(lambda x: x.plain if isinstance(x, cls) else x, (args, kwargs))
            return func(*args, **kwargs)
        with without_subclass_functions():
            if func in _WATCHING and not _is_fsdp_hook(args[-1]):
                _watch(tree_leaves((args, kwargs)))
            result = func(*args, **kwargs)
            if not torch.is_grad_enabled() or not isinstance(result, (RecordedTensor, tuple)):
                return result
            given = tree_leaves((args, kwargs))
            if not any(_is(each, Width.WIDE) and each.requires_grad for each in given):
                return result
            old = set(map(_memory_of, given))
            is_new = [_is(x, Width.SMALL) and x.requires_grad and _memory_of(x) not in old for x in tree_leaves(result)]
            if not any(is_new):
                return result
            decisions = iter(is_new)
            return tree_map(lambda each: _forked(each) if next(decisions) else each, result)


def start_record(record: Record, head: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`head(*args, **kwargs)`, recorded. The copies keep the operands as they are now, whatever happens to them."""

    def entered(operand: Any) -> Any:
        return _Enter.apply(_copied(operand), record) if isinstance(operand, Tensor) and operand.ndim else operand

    args, kwargs = tree_map(entered, (args, kwargs))
    return head(*args, **kwargs)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copy: Tensor, record: Record) -> Tensor:
        ctx.set_materialize_grads(False)
        ref = _ref_to_copy(copy)
        return _tensor(ref, Memory(ref, Width.OPERAND, copy.device, [record]))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def _recorded(op: OpOverload, args: Any, kwargs: dict[str, Any], memories: list[Memory]) -> Any:
    name, traits, device = op.overloadpacket.__name__, traits_of(op), memories[0].device
    first = _memory_of(args[0]) if args else None
    rules.check_op(op, first, first is not None and args[0].requires_grad, memories)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if any(x.device != device and x.ndim and not (op is aten.index.Tensor and x.is_cpu) for x in tensors):
        raise rules.Unrecordable(name)
    records = list(dict.fromkeys(record for memory in memories for record in memory.records))
    is_view, plain = traits.aliases_first and not traits.written, [x for x in tensors if not _memory_of(x)]
    if not is_view:
        rules.check_room(name, records, rules.width_of(memories), plain)
    result = rules.foreseen(op, tree_map(_like, args), tree_map(_like, kwargs), device)
    likes = [] if traits.written else tree_leaves(result)
    waiting = [(_like(x), memory.width) for x in tensors if (memory := _memory_of(x))]
    width = first.width if first and traits.aliases_first else rules.width_after(likes, waiting, name)
    is_trained = torch.is_grad_enabled() and op is not aten.detach.default and any(x.requires_grad for x in tensors)
    refs, named = tree_map(_operand, (args, kwargs))
    after = [memory.last_write for memory in memories if memory.last_write]
    line = graph_line.get() or users_line()
    named.pop("device", None)
    call = Call(op, likes, refs, named, after, line, is_wide=width is not Width.SMALL, is_differentiable=is_trained)
    records[0].calls += not is_view
    records[0].room -= sum(rules.without_repeats(x).nbytes for x in plain)
    if first and traits.written:
        first.last_write, first.requires_grad = call, first.requires_grad or is_trained
        first.join(records)
        return args[0]
    refs_made = (Ref(call, index, is_trained and like.is_floating_point()) for index, like in enumerate(likes))
    if first and is_view:
        with torch.inference_mode(args[0].is_inference()):
            return tree_map(lambda _: _tensor(next(refs_made), first), result)
    return tree_map(lambda _: _tensor(ref := next(refs_made), Memory(ref, width, device, records)), result)


def _operand(leaf: Any) -> Any:
    """How a call that is being recorded refers to `leaf`."""
    if not isinstance(leaf, Tensor):
        return leaf
    if not _memory_of(leaf):
        with with_autograd():
            return _ref_to_copy(_copied(leaf))
    ref = _ref_of(leaf)
    # As after `requires_grad_()` or a hand-written function, autograd may know more about it than the record does.
    is_hooked = not all(map(_is_fsdp_hook, gradient_hooks_of(leaf)))
    if leaf.requires_grad and (leaf.is_leaf or not ref.call.is_differentiable or is_hooked):
        ref.watch.is_asked_for = True
    return Ref(ref.call, ref.index, leaf.requires_grad, ref.watch)


def _copied(tensor: Tensor) -> Tensor:
    tensor = tensor.plain if isinstance(tensor, OnDemandTensor) else tensor
    distinct = rules.without_repeats(tensor)
    return tensor.clone() if distinct is tensor else distinct.clone().expand(tensor.shape)


def _ref_to_copy(copy: Tensor) -> Ref:
    return Ref(
        Call(None, [rules.meta_like(copy)], copy=copy, is_differentiable=copy.requires_grad), 0, copy.requires_grad
    )


def _tensor(ref: Ref, memory: Memory) -> RecordedTensor:
    tensor = (GuardedTensor if memory.width is Width.WIDE else RecordedTensor)(memory, ref.like)
    assert isinstance(tensor, RecordedTensor)
    tensor._watch, memory.refs[ref.watch] = ref.watch.on(tensor), ref
    return tensor


def _forked(result: RecordedTensor) -> Tensor:
    memory = _memory_of(result)
    assert memory
    like, after = _ref_of(result).like.clone(), [memory.last_write] if memory.last_write else []
    ref = Ref(Call(aten.clone.default, [like], (_operand(result),), {}, after, is_differentiable=True), 0, True)
    for tensor in (watch.tensor() for watch in watches_before(ref.call)):
        if type(tensor) is RecordedTensor and tensor is not result:
            tensor.__class__ = GuardedTensor
    return forked(
        result, ref.call, memory.records, lambda: _tensor(ref, Memory(ref, Width.SMALL, memory.device, memory.records))
    )


def _watch(leaves: Sequence[Any]) -> None:
    """Gradients go through these tensors from now on, also those of the results that they already have."""
    for tensor in leaves:
        if isinstance(tensor, RecordedTensor) and tensor._watch and tensor.requires_grad:
            tensor._watch.is_asked_for = True
            if (memory := _memory_of(tensor)) and memory.width is Width.WIDE:
                memory.compute("a hook, or a request for its gradient")


def _is_fsdp_hook(hook: Any) -> bool:
    """FSDP gathers its weights in a hook on each output, which runs without a gradient as well."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.fsdp")


def _memory_of(leaf: Any) -> Memory | None:
    """None unless `leaf` is a recorded tensor that waits."""
    memory = leaf._waiting[0] if isinstance(leaf, RecordedTensor) and leaf._waiting else None
    return memory if isinstance(memory, Memory) and not memory.is_filled else None


def _is(leaf: Any, width: Width) -> bool:
    memory = _memory_of(leaf)
    return memory is not None and memory.width is width


def _ref_of(tensor: Any) -> Ref:
    return tensor._waiting[0].refs[tensor._watch]


def _like(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return _ref_of(leaf).like if _memory_of(leaf) else rules.meta_like(leaf)
