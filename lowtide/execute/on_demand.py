"""An output that takes no memory until someone reads it, and then is what eager would have returned."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.dispatch import tree_leaves, tree_map
from lowtide.compat.schemas import traits_of
from lowtide.compat.subclass import NO_TORCH_FUNCTION, adopt, hollow, without_class
from lowtide.execute.codegen import Runnable
from lowtide.execute.late_memory import LateMemory
from lowtide.graph.ir import Value
from lowtide.graph.sizes import Sizes, concrete
from lowtide.patching import Need, install_patches

aten = torch.ops.aten

_COPIES = (aten._to_copy.default, aten.clone.default)


def on_demand_runner(body: Runnable, result: Value) -> Runnable:
    """Nobody else may write to the operands: `defer_output` copies those that the user can reach."""

    def run(operands: list[Any], sizes: Sizes) -> Sequence[Any]:
        install_patches(Need.LAZY_OUTPUTS)
        held = [operand.detach() for operand in operands]
        operands.clear()
        shape, stride = concrete(result.shape, sizes), concrete(result.stride, sizes)
        like = torch.empty_strided(shape, stride, dtype=result.dtype, device="meta")
        memory = LateMemory(lambda: body(list(held), sizes)[0], like, result.device, sum(x.nbytes for x in held))
        return [OnDemandTensor(memory, like)]

    return run


class OnDemandTensor(Tensor):
    """A tensor whose memory is not filled yet. Its views stay unfilled too, and so do large casts and clones.

    Any other use *settles* it: it gets real storage, and from then on every op runs on that as usual.
    """

    __torch_function__ = NO_TORCH_FUNCTION
    # The late memory, and a meta tensor with this tensor's layout in it. None once it is settled.
    _waiting: tuple[LateMemory, Tensor] | None = None

    def __new__(cls, memory: LateMemory, view: Tensor) -> OnDemandTensor:
        self = hollow(cls, view, memory.device)
        self._waiting = memory, view
        return self

    def __init__(self, *_: Any) -> None:
        super().__init__()

    @torch.compiler.disable  # it is also reached from the eager parts of a compiled function, as are those below
    def settle(self) -> None:
        if waiting := self._waiting:
            memory, view = waiting
            adopt(self, memory.tensor(view, is_inference=self.is_inference()))
            self._waiting = None

    @property
    @torch.compiler.disable
    def plain(self) -> Tensor:
        """An ordinary tensor that autograd knows as a view of this one."""
        self.settle()
        with torch.inference_mode(False), torch.enable_grad():
            return aten.alias.default(self)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if len(tensors) == 1 and args and isinstance(args[0], cls):
            result = args[0]._without_reading(func, args[1:], kwargs)
            if result is not None:
                return result
        ours = {id(tensor): tensor for tensor in tensors if isinstance(tensor, cls)}
        reals = {key: tensor._real() for key, tensor in ours.items()}
        real_args, real_kwargs = tree_map(lambda leaf: reals.get(id(leaf), leaf), (args, kwargs))
        result = func(*real_args, **real_kwargs)
        if not traits_of(func).written:
            return result
        for key, tensor in ours.items():  # `squeeze_`, `set_` and `out=` change more than the contents
            adopt(tensor, reals[key])
        originals = {id(reals[key]): tensor for key, tensor in ours.items()}
        return tree_map(lambda leaf: originals.get(id(leaf), leaf), result)

    def _without_reading(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an op that does not need the contents yet, or else None."""
        traits, waiting = traits_of(func), self._waiting
        if waiting is None or waiting[0].is_filled:
            return self._detached() if func is aten.detach.default else None
        memory, view = waiting
        if traits.aliases_first and not traits.written and not view.is_complex():  # a layout cannot express a conjugate
            views = func(view, *args, **kwargs)
            with torch.inference_mode(self.is_inference()):
                return tree_map(lambda each: OnDemandTensor(memory, each), views)
        if func in _COPIES and kwargs.get("device") in (None, self.device) and not kwargs.get("pin_memory"):
            like = func(view, *args, **{name: x for name, x in kwargs.items() if name != "device"})
            if like.nbytes >= memory.pinned:  # a smaller copy takes less memory if it is made now
                return OnDemandTensor(memory.copy(view, lambda real: func(real, *args, **kwargs), like), like)
        return None

    def _detached(self) -> OnDemandTensor:
        """`nn.Parameter` insists that `detach` keeps the class."""
        real = self._real()
        with torch.inference_mode(self.is_inference()):
            adopt(detached := hollow(type(self), real, real.device), real)
        return detached

    def _real(self) -> Tensor:
        self.settle()
        return without_class(self)

    @torch.compiler.disable
    def _leaf(self) -> Tensor:
        return self._real().requires_grad_(self.requires_grad)

    def as_subclass(self, cls: Any) -> Any:
        return self.plain.as_subclass(cls)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._leaf(), memo) if self.is_leaf else super().__deepcopy__(memo)


def _settling(name: str) -> Callable[..., Any]:
    def method(self: OnDemandTensor, *args: Any, **kwargs: Any) -> Any:
        self.settle()
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


def _on_a_leaf(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._leaf(), name)(*args, **kwargs)


# These methods reach the memory without dispatching an op. Those in the second group also reject a subclass, or would
# expose its name.
for _name in ("untyped_storage", "data_ptr", "const_data_ptr", "apply_", "map_", "map2_"):
    if hasattr(Tensor, _name):
        setattr(OnDemandTensor, _name, _settling(_name))
for _name in ("tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__", "__repr__", "__format__"):
    setattr(OnDemandTensor, _name, _on_a_leaf(_name))
