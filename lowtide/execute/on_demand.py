"""An output that takes no memory until someone reads it, and then is what eager would have returned."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.autograd import without_autocast
from lowtide.compat.dispatch import tree_leaves, tree_map
from lowtide.compat.schemas import traits_of
from lowtide.compat.subclass import NO_TORCH_FUNCTION, hollow, restride, snapshot, view_tracking_off
from lowtide.execute.codegen import Runnable
from lowtide.graph.ir import Value
from lowtide.graph.sizes import Sizes, concrete

aten = torch.ops.aten

_COPIES = (aten._to_copy.default, aten.clone.default)


def on_demand_runner(body: Runnable, result: Value, exposed: Collection[int]) -> Runnable:
    """The operands at `exposed` are the user's, who may change them before reading the result."""

    def run(operands: list[Any], sizes: Sizes) -> Sequence[Any]:
        held = [snapshot(operand) if index in exposed else operand for index, operand in enumerate(operands)]
        operands.clear()
        shape, stride = concrete(result.shape, sizes), concrete(result.stride, sizes)
        like = torch.empty_strided(shape, stride, dtype=result.dtype, device="meta")
        return [OnDemandTensor(_Contents(lambda: body(list(held), sizes)[0], weakref.WeakSet()), like, result.device)]

    return run


class _Contents:
    """`copies` are the casts and clones, of anything that shares this memory, that are yet to be computed."""

    def __init__(self, compute: Callable[[], Tensor], copies: weakref.WeakSet[_Contents]) -> None:
        self._compute: Callable[[], Tensor] | None = compute
        self.copies = copies

    @property
    def is_ready(self) -> bool:
        return self._compute is None

    def get(self) -> Tensor:
        if self._compute is not None:
            with torch.inference_mode(False), torch.no_grad(), without_autocast(), view_tracking_off():
                self._tensor, self._compute = self._compute(), None
        return self._tensor

    def writable(self) -> Tensor:
        for copy in list(self.copies):
            copy.get()
        return self.get()


class OnDemandTensor(Tensor):
    """Views, casts and clones of it wait too. Any other op computes it, once, and then runs on the real tensor."""

    __torch_function__ = NO_TORCH_FUNCTION
    _contents: _Contents

    def __new__(cls, contents: _Contents, like: Tensor, device: torch.device) -> OnDemandTensor:
        self = hollow(cls, like.shape, like.stride(), int(like.storage_offset()), like.dtype, device)
        self._contents = contents
        return self

    def __init__(self, *_: Any) -> None:
        super().__init__()

    @classmethod
    @torch.compiler.disable  # it is also reached from the eager parts of a compiled function
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, traits = kwargs or {}, traits_of(func)
        first = args[0] if args and isinstance(args[0], cls) else None
        if first is not None and torch.Tag.inplace_view in func.tags:
            return first._change_view(func, args[1:], kwargs)
        is_view = traits.aliases_first and not traits.written
        if first is not None and sum(isinstance(x, Tensor) for x in tree_leaves((args, kwargs))) == 1:
            stays = kwargs.get("device") in (None, first.device) and not kwargs.get("pin_memory")
            if is_view or (func in _COPIES and stays and not first._contents.is_ready):
                return first._derive(func, args[1:], kwargs, is_view)
        read = _Contents.writable if traits.written else _Contents.get
        real_args, real_kwargs = tree_map(lambda x: read(x._contents) if isinstance(x, cls) else x, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        return first if first is not None and traits.written and result is real_args[0] else result

    def _derive(self, func: Any, args: Any, kwargs: dict[str, Any], is_view: bool) -> Any:
        source = self._contents
        likes = func(self._on_meta(), *args, **{name: x for name, x in kwargs.items() if name != "device"})

        def derived(like: Tensor, pick: Callable[[Any], Tensor]) -> OnDemandTensor:
            copies = source.copies if is_view else weakref.WeakSet()
            contents = _Contents(lambda: pick(func(source.get(), *args, **kwargs)), copies)
            if not is_view:
                source.copies.add(contents)
            with torch.inference_mode(self.is_inference() if is_view else torch.is_inference_mode_enabled()):
                return OnDemandTensor(contents, like, self.device)

        if isinstance(likes, Tensor):
            return derived(likes, lambda only: only)
        return [derived(like, itemgetter(index)) for index, like in enumerate(likes)]

    def _change_view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> OnDemandTensor:
        """Such as `squeeze_`: the real tensor changes, and then this one's own shape."""
        real = func(aten.alias.default(self._contents.writable()), *args, **kwargs)
        self._contents = _Contents(lambda: real, self._contents.copies)
        restride(self, real)
        return self

    def _on_meta(self) -> Tensor:
        span = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        storage = torch.empty(self.storage_offset() + max(0, span + 1), dtype=self.dtype, device="meta")
        return storage.as_strided(self.shape, self.stride(), self.storage_offset())

    @torch.compiler.disable
    def _real(self) -> Tensor:
        """For the methods that reach a tensor's memory without an op. Whoever gets it may write to it."""
        return self._contents.writable().detach().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._real())

    def __format__(self, format_spec: str) -> str:
        return format(self._real(), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._real().__deepcopy__(memo) if self.is_leaf else super().__deepcopy__(memo)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._real(), name)(*args, **kwargs)


for _name in ("tolist", "numpy", "data_ptr", "__array__", "__dlpack__", "share_memory_"):
    setattr(OnDemandTensor, _name, _forwarded(_name))
