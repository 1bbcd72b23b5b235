"""What Triton 3.6's interpreter lacks for Inductor's kernels: libdevice, bfloat16's rounding, atomics and speed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.language.extra import libdevice
from triton.runtime import interpreter as stock

_LIBDEVICE = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod hypot "
    "isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_RENAMED = {"nearbyint": torch.round, "sqrt_rn": torch.sqrt, "div_rn": torch.div, "fma": lambda a, b, c: a * b + c}


def complete_interpreter() -> None:
    for name, function in ({name: getattr(torch, name) for name in _LIBDEVICE.split()} | _RENAMED).items():
        setattr(libdevice, name, _elementwise(function))
    builder = stock.InterpreterBuilder
    builder.cast_impl = _cast
    builder.create_fp_to_fp = lambda self, source, kind, rounding: _cast(self, source, kind)
    builder.get_bf16 = lambda self, number: _cast(self, self.get_fp32(number), tl.bfloat16)
    builder.create_atomic_rmw = _on_dense_arrays(builder.create_atomic_rmw)
    stock.ReduceOps.generic_reduce = _reduce_by_halves
    # The device's memory is the host's, so a kernel works on its arguments where they are.
    stock.GridExecutor._init_args_hst = lambda self, args, kwargs: (list(map(_scalar, args)), kwargs)
    stock.GridExecutor._restore_args_dev = lambda *_: None
    stock.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    stock._patch_lang = _with_core(stock._patch_lang)
    stock._patch_lang_tensor = _with_index(stock._patch_lang_tensor)
    np.seterr(all="ignore")  # masked lanes divide by zero


def _on_dense_arrays(atomic: Callable[..., Any]) -> Callable[..., Any]:
    """The stock atomics ignore strides, so under a broadcast mask they update one element of a row."""

    def dense(leaf: Any) -> Any:
        return stock.TensorHandle(leaf.data.copy(), leaf.dtype) if isinstance(leaf, stock.TensorHandle) else leaf

    return lambda *args: atomic(*map(dense, args))


def _scalar(argument: Any) -> Any:
    """A CPU's scalar reaches a kernel by value, as a number or still as a tensor."""
    if isinstance(argument, torch.Tensor) and argument.is_cpu:
        argument = argument.item()
    if isinstance(argument, float):
        return tl.tensor(stock.TensorHandle(np.array([argument]), tl.float64), tl.float64)
    return argument


def _with_core(patch: Callable[..., Any]) -> Callable[..., Any]:
    """Patch all of the language once for a launch, where the stock code does it for each call of a helper."""

    def sees_both() -> None: ...

    sees_both.__globals__["core"] = tl.core
    return lambda kernel: patch(sees_both)


def _with_index(patch: Callable[..., Any]) -> Callable[..., Any]:
    def patch_tensor(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))  # for NumPy 2.4

    return patch_tensor


def _tensor(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    return tl.tensor(stock.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _elementwise(function: Callable[..., torch.Tensor]) -> Callable[..., tl.tensor]:
    def call(*operands: Any) -> tl.tensor:
        first, *_ = operands = [stock.interpreter_semantic.to_tensor(each) for each in operands]
        with _disable_current_modes():
            data = function(*(torch.from_numpy(each.handle.data.copy()) for each in operands)).numpy()
        dtype = tl.int1 if data.dtype == bool else first.dtype
        data = data.astype(stock._get_np_dtype(dtype))
        is_block = any(each.type.is_block() for each in operands)
        return _tensor(data, dtype) if is_block else tl.tensor(stock.TensorHandle(data, dtype), dtype)

    return call


def _cast(builder: Any, source: Any, kind: Any) -> Any:
    """The stock cast to bfloat16 truncates, where a GPU rounds to the nearest."""
    data, dtype = source.data, kind.scalar
    if source.dtype.scalar == tl.bfloat16:
        data = (data.astype(np.uint32) << 16).view(np.float32)
    if dtype != tl.bfloat16:
        return stock.TensorHandle(data.astype(stock._get_np_dtype(dtype)), dtype)
    bits = data.astype(np.float32).view(np.uint32)
    rounded = np.where(np.isnan(data), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return stock.TensorHandle(rounded.astype(np.uint16), dtype)


def _reduce_by_halves(self: Any, operands: Any) -> list[tl.tensor]:
    """The stock reduction combines one element at a time. A block's sizes are powers of two."""
    operands, axis = self.unravel(operands, self.axis)
    while operands[0].handle.data.shape[axis] > 1:
        halves = [[_tensor(x, each.dtype) for x in np.split(each.handle.data, 2, axis)] for each in operands]
        combined = self.combine_fn(*(pair[0] for pair in halves), *(pair[1] for pair in halves))
        operands = combined if isinstance(combined, tuple | tl.tuple) else (combined,)
    arrays = [each.handle.data if self.keep_dims else each.handle.data.squeeze(axis) for each in operands]
    return [self.to_tensor(array, each.dtype) for array, each in zip(arrays, operands, strict=True)]
