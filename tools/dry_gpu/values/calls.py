"""Runs each ATen call twice: on the stand-in to get its results' layout, and on the CPU to get their contents."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tools.dry_gpu.state import copies, copying_up_to
from tools.dry_gpu.values.attention import attention
from tools.dry_gpu.values.host import CPU, SHORT, on_host, seeded, to_device, widened

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")

_PLAIN = (Tensor, torch.nn.Parameter)
_TRACING = (FakeTensor, FunctionalTensor)
_WITHOUT_CONTENTS = ("empty", "new_empty", "_unsafe_view", "set_", "resize_", "record_stream", "is_", "_fused_sdp")
# The CPU's counterpart of each GPU-only product.
_PRODUCTS = {aten.mm: torch.mm, aten.bmm: torch.bmm, aten.addmm: torch.addmm, aten.baddbmm: torch.baddbmm}
# Operators that only a GPU has a kernel for.
_COMPOSED = get_decompositions([aten._fused_rms_norm, aten._fused_rms_norm_backward])
_COMPOSED[aten._fused_dropout.default] = lambda x, kept, generator=None: aten.native_dropout(x, 1 - kept, True)


class Computing(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(not issubclass(kind, _TRACING) and kind not in _PLAIN for kind in types):
            return NotImplemented  # the subclass goes first, and its own calls come back here
        if not _has_values_on_device(func, args, kwargs):
            return func(*args, **kwargs)
        if func.namespace != "aten":  # a custom operator, whose own calls need computing
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        names = [argument.name for argument in func._schema.arguments]
        named = dict(zip(names, args, strict=False)) | kwargs
        if _counts_elements(func, named):  # the stand-in's call would read a count that no kernel has computed
            results = _on_cpu(func, named, seed=None)
            return args[0] if func._schema.is_mutable else tree_map(lambda x: to_device(x, args[0]), results)
        seed = _seed_of(named.get("generator")) if torch.Tag.nondeterministic_seeded in func.tags else None
        with copying_up_to(0):  # the device's own call must leave memory alone
            results = func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            return _on_cpu(func, named, seed)
        computed = attention(named, results, seed) if "_attention" in func.__name__ else _on_cpu(func, named, seed)
        for result, contents in zip(tree_leaves(results), tree_leaves(computed), strict=False):
            if isinstance(result, Tensor) and contents is not None and contents.numel() == result.numel():
                on_host(result).copy_(contents.reshape(result.shape))
        return results


def replace_kernels() -> None:
    """Replace two CUDA kernels outright, since dispatch modes are off while Dynamo compiles.

    They are needed then because Dynamo prints tensors, and lowtide creates an optimizer's state.
    """

    def fill_(tensor: Tensor, number: float) -> Tensor:
        if copies():
            on_host(tensor).fill_(number)
        return tensor

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being replaced
        _library.impl("fill_.Scalar", fill_, "CUDA")
        _library.impl("nonzero", lambda mask: to_device(on_host(mask).nonzero(), mask), "CUDA")


def _has_values_on_device(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if not isinstance(func, torch._ops.OpOverload) or func.is_view or torch.Tag.inplace_view in func.tags:
        return False
    if func.__name__.startswith(_WITHOUT_CONTENTS) or torch._guards.active_fake_mode():
        return False
    leaves = tree_leaves([args, kwargs])
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    devices = [each.device for each in tensors] + [leaf for leaf in leaves if isinstance(leaf, torch.device)]
    kinds = {device.type for device in devices}
    return "cuda" in kinds and "meta" not in kinds and all(type(x) in _PLAIN for x in tensors)


def _counts_elements(func: Any, named: dict[str, Any]) -> bool:
    if isinstance(indices := named.get("indices"), list):
        return any(index is not None and index.dtype is torch.bool for index in indices)
    return torch.Tag.dynamic_output_shape in func.tags


def _seed_of(generator: torch.Generator | None) -> int:
    torch.cuda.init()
    generator = generator or torch.cuda.default_generators[0]
    return hash((generator.initial_seed(), generator.get_offset())) % 2**62


def _is_written(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write)


def _on_cpu(func: Any, named: dict[str, Any], seed: int | None) -> Any:
    made: dict[int, Tensor] = {}

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return made[id(leaf)] if id(leaf) in made else made.setdefault(id(leaf), widened(leaf))
        return CPU if isinstance(leaf, torch.device) else leaf

    converted = tree_map(convert, named)
    for name, replacement in {"half_to_float": False, "generator": None, "pin_memory": False}.items():
        if name in converted:
            converted[name] = replacement
    if converted.get("input_dtype") in SHORT:
        converted["input_dtype"] = torch.float32
    call = func
    if func.overloadpacket in _PRODUCTS and converted.pop("out_dtype", None):
        call = _PRODUCTS[func.overloadpacket]
    positional = [each.name for each in func._schema.arguments if not each.kwarg_only]
    args = [converted.pop(name) for name in positional if name in converted]
    with seeded(seed):
        results = _COMPOSED.get(func, call)(*args, **converted)
    for tensor in tree_leaves([named.get(each.name) for each in func._schema.arguments if _is_written(each)]):
        if isinstance(tensor, Tensor) and tensor.dtype in SHORT:
            on_host(tensor).copy_(made[id(tensor)])
    return results
