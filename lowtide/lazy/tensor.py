"""The tensor that user code holds. An op that cannot be recorded computes it, and then runs as usual."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat.autograd import is_differentiated_as_usual, is_in_backward
from lowtide.compat.dispatch import OpOverload, TorchDispatchMode, tree_leaves, tree_map
from lowtide.compat.fsdp import is_fsdp_hook
from lowtide.compat.schemas import traits_of
from lowtide.compat.subclass import (
    adopt,
    as_on_a_new_thread,
    composite_kernel,
    has_own_functions,
    hollow,
    sharing_its_version,
    without_class,
    without_subclass_functions,
)
from lowtide.compat.threads import is_compiling
from lowtide.errors import BudgetError
from lowtide.lazy import recorder, rules, sources
from lowtide.lazy.calls import Ref, Watch
from lowtide.lazy.gradients import forked, is_watched
from lowtide.lazy.lists import glimpsed, is_listed, may_glimpse
from lowtide.lazy.memory import (
    Memory,
    Record,
    Shortcut,
    calling,
    compute_alone,
    compute_whole,
    in_users_call,
    records_of,
)
from lowtide.lazy.programs import DEFERRED
from lowtide.lazy.recorder import memory_of, ref_of
from lowtide.lazy.runs import values_of
from lowtide.lazy.unseen import followed, following, wide_among
from lowtide.policy import policy

aten = torch.ops.aten

_GRAD_FN: Any = Tensor.grad_fn
_WATCHING = {Tensor.register_hook, Tensor.retain_grad, _GRAD_FN.__get__, torch.autograd.grad}
_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_FOR_ITS_GRADIENT = "a hook, or another reader of its gradient"


class LazyTensor(Tensor):
    """A tensor whose memory may not be filled yet. Once it is *settled* on real storage, every op runs on that."""

    _lazy_memory: Memory | None = None
    _lazy_watch: Watch
    # A meta tensor with its layout in that memory. None once it is settled.
    _lazy_view: Tensor | None = None
    _is_small = False

    def __new__(cls, ref: Ref, memory: Memory) -> LazyTensor:
        self = hollow(cls, ref.like, memory.device)
        self._lazy_memory, self._lazy_watch, self._lazy_view = memory, ref.watch.on(self), ref.like
        self._is_small = memory.is_small
        memory.refs[ref.watch] = ref
        return self

    def __init__(self, *_: Any) -> None:
        super().__init__()

    @classmethod
    @torch.compiler.disable  # it is also reached from the eager parts of a compiled function, as are those below
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(has_own_functions(kind) and not issubclass(kind, cls) for kind in types):
            args, kwargs = tree_map(lambda x: x.plain if isinstance(x, cls) else x, (args, kwargs))
            return func(*args, **kwargs)
        if func in _WATCHING and not is_fsdp_hook(args[-1]):
            for tensor in filter(memory_of, tree_leaves((args, kwargs))):
                tensor._lazy_watch.is_asked_for = True
        return as_users_call(func, args, kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with without_subclass_functions():
            if memories := [memory for leaf in tree_leaves((args, kwargs)) if (memory := memory_of(leaf))]:
                try:
                    return _while_waiting(func, args, kwargs)
                except rules.Unrecordable as obstacle:
                    reader = _FOR_ITS_GRADIENT if is_in_backward() else str(obstacle)
                if may_glimpse(func, memories):
                    return _on_real_tensors(func, *glimpsed((args, kwargs)))
                _compute(memories, reader, alone=all(memory.is_small for memory in memories))
            return _on_real_tensors(func, args, kwargs)

    @torch.compiler.disable
    def settle(self) -> None:
        if self._lazy_memory and (view := self._lazy_view) is not None:
            with without_subclass_functions():
                adopt(self, self._lazy_memory.tensor(view, is_inference=self.is_inference()))
            self._lazy_memory = self._lazy_view = None

    @property
    @torch.compiler.disable
    def plain(self) -> Tensor:
        """An ordinary tensor that autograd knows as a view of this one."""
        self.settle()
        with torch.inference_mode(False), torch.enable_grad(), without_subclass_functions():
            return aten.alias.default(self)

    def _real(self) -> Tensor:
        self.settle()
        with without_subclass_functions():
            return without_class(self)

    @torch.compiler.disable
    def _leaf(self) -> Tensor:
        return self._real().requires_grad_(self.requires_grad)

    @torch.compiler.disable
    def _values(self) -> Tensor:
        """Its values, for a reader that keeps nothing. A few of them are computed without the rest."""
        # `torch.tensor([x])` switches dispatch off, and a criterion would have our own calls recorded.
        with as_on_a_new_thread(), without_subclass_functions(), following(None):
            memory = memory_of(self)
            if memory and self.numel() <= policy().small_result * memory.like.numel() and _may_run_head([memory]):
                return values_of(memory.records, [memory.read(ref_of(self))])[0]
            return self._real()

    def as_subclass(self, cls: Any) -> Any:
        return self.plain.as_subclass(cls)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._leaf(), memo) if self.is_leaf else super().__deepcopy__(memo)


def as_users_call(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make the call. Its small results share one run of the head when it ends, and come back as plain tensors."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    # Another subclass could give an op a gradient of its own, which the record would not know.
    is_ours = set(map(type, tensors)) <= {Tensor, nn.Parameter, LazyTensor}
    with without_subclass_functions():
        with calling(as_the_user=is_ours), ExitStack() as stack:
            code = followed.get()
            records = [*records_of(filter(None, map(memory_of, tensors))), *(code.records if code else ())]
            records = [record for record in records if record.site.rule != DEFERRED]
            wide = wide_among([tensor for tensor in tensors if type(tensor) is Tensor], records) if records else []
            if (wide or (code and records)) and is_ours and func not in _BACKWARDS:
                stack.enter_context(sources.offering(wide))
                stack.enter_context(_RecordingWideResults(records))
            result = func(*args, **kwargs)
        return _handed_over(result) if isinstance(result, (LazyTensor, tuple, list)) else result


class _RecordingWideResults(TorchDispatchMode):
    """Also records the ops of one user's call that read no lazy tensor, as `kl_div` takes the log of its target."""

    def __init__(self, records: Sequence[Record]) -> None:
        super().__init__()
        self._records = records

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kernel := composite_kernel(func):
            with self:
                return kernel(*args, **kwargs)
        if LazyTensor not in types and _is_users_call():
            with suppress(rules.Unrecordable):
                return recorder.made(func, args, kwargs, LazyTensor, self._records)
        return func(*args, **kwargs)


def _handed_over(result: Any) -> Any:
    tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, LazyTensor)]
    small = {tensor for tensor in tensors if tensor._is_small}
    waiting = {tensor: memory for tensor in tensors if (memory := memory_of(tensor))}
    shortcuts = {
        tensor: Shortcut(memory.read(ref_of(tensor)), memory.records)
        for tensor, memory in waiting.items()
        if tensor in small and tensor.requires_grad
    }
    if due := [memory for tensor, memory in waiting.items() if tensor in small or _costs_more(tensor, memory)]:
        if any(map(is_watched, shortcuts.values())) and not all(map(is_listed, records_of(due))):
            compute_whole(due, _FOR_ITS_GRADIENT)
        _compute(due, "a small result", alone=True)
    if not small:
        return result
    plain = {id(tensor): _as_plain(tensor, shortcuts.get(tensor)) for tensor in small}
    return tree_map(lambda leaf: plain.get(id(leaf), leaf), result)


def _costs_more(tensor: Tensor, memory: Memory) -> bool:
    """Whether keeping it lazy takes more than computing it. With a gradient, eager keeps its operands as well."""
    return not tensor.requires_grad and memory.copied > memory.like.nbytes


def _as_plain(tensor: LazyTensor, shortcut: Shortcut | None) -> Tensor:
    tensor.settle()
    plain = sharing_its_version(tensor)  # autograd may have saved `tensor`, and must notice a write
    return forked(tensor, plain, shortcut) if tensor.requires_grad else plain


def _compute(memories: Sequence[Memory], reader: str, *, alone: bool) -> None:
    obstacle = rules.why_not_again(memories) if alone else None
    if alone and _may_run_head(memories):
        try:
            return compute_alone(memories)
        except BudgetError:
            if any(record.site.rule != DEFERRED for record in records_of(memories)):
                raise
            obstacle = "which does not fit the budget in shards either"  # its step has fitted, and is over
    return compute_whole(memories, f"{reader}, {obstacle}" if obstacle else reader)


def _may_run_head(memories: Sequence[Memory]) -> bool:
    return not (is_in_backward() or is_compiling.get() or rules.why_not_again(memories))


def _while_waiting(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if kernel := composite_kernel(op):  # under `inference_mode`, no autograd has taken it apart
        return kernel(*args, **kwargs)
    if rules.is_view(op):
        return recorder.viewed(op, args, kwargs, LazyTensor)
    is_users_call = _is_users_call()
    if rules.reads_no_contents(op) and (memory := memory_of(args[0])):
        kwargs = kwargs | {"device": kwargs.get("device") or args[0].device}
        if is_users_call and memory.records[0].site.rule != DEFERRED:
            with suppress(rules.Unrecordable):
                return recorder.made(op, args, kwargs, LazyTensor, memory.records)
        is_users_call = is_users_call and not is_listed(memory.records[0])  # each reader would run the head for it
        if is_users_call and rules.can_wait(op) and not rules.is_small(args[:1], memory.records):
            return recorder.recorded(op, args, kwargs, LazyTensor, is_users_call=True)
        return op(recorder.like_of(args[0]), *args[1:], **kwargs)
    if op is aten._to_copy.default and kwargs.get("device") not in (None, args[0].device):
        return op(args[0]._values(), **kwargs)
    return recorder.recorded(op, args, kwargs, LazyTensor, is_users_call=is_users_call)


def _is_users_call() -> bool:
    return in_users_call.get() and not is_in_backward() and is_differentiated_as_usual()


def _on_real_tensors(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    ours = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, LazyTensor)}
    reals = {key: tensor._real() for key, tensor in ours.items()}
    if op is aten.detach.default:  # `nn.Parameter` insists that `detach` keeps the class
        with torch.inference_mode(args[0].is_inference()):
            adopt(detached := hollow(LazyTensor, real := reals[id(args[0])], real.device), real)
        return detached
    real_args, real_kwargs = tree_map(lambda leaf: reals.get(id(leaf), leaf), (args, kwargs))
    result = op(*real_args, **real_kwargs)
    if not traits_of(op).written:
        return result
    for key, tensor in ours.items():  # `squeeze_`, `set_` and `out=` change more than the contents
        adopt(tensor, reals[key])
    originals = {id(reals[key]): tensor for key, tensor in ours.items()}
    return tree_map(lambda leaf: originals.get(id(leaf), leaf), result)


def _through(name: str, stand_in: Callable[[LazyTensor], Tensor]) -> None:
    """Have the method `name` run on `stand_in(self)`."""

    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(Tensor, name)(stand_in(self), *args, **kwargs)

    if hasattr(Tensor, name):
        setattr(LazyTensor, name, torch.compiler.disable(method))


def _settled(tensor: LazyTensor) -> Tensor:
    tensor.settle()
    return tensor


# These methods reach the memory without dispatching an op. Those in the second group also reject a subclass, or would
# expose its name.
for _name in ("untyped_storage", "data_ptr", "const_data_ptr", "apply_", "map_", "map2_"):
    _through(_name, _settled)
for _name in ("numpy", "__array__", "__dlpack__", "__reduce_ex__", "__repr__", "__format__"):
    _through(_name, LazyTensor._leaf)
for _name in ("item", "tolist", "__bool__", "__int__", "__index__", "__float__", "__complex__"):
    _through(_name, LazyTensor._values)
