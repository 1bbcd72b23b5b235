"""Tensors without data, meta or fake, and the kernels that must stand in for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.library import _scoped_library
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lowtide.compat.attention import attention_as_on_gpu
from lowtide.compat.storages import swap
from lowtide.compat.threads import Switch

aten = torch.ops.aten

_readers: list[tuple[set[FakeTensorMode], Callable[[Tensor], Any]]] = []


def has_data(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def is_plain_fake(value: Any) -> bool:
    """Whether it stands for a strided tensor that is no subclass."""
    return type(value) is FakeTensor and value.layout is torch.strided


@contextmanager
def in_mode_of(tensors: Sequence[Any]) -> Iterator[None]:
    """New tensors are fake if these are."""
    fake = next((tensor for tensor in tensors if isinstance(tensor, FakeTensor)), None)
    with ExitStack() as stack:
        if fake is not None and fake.fake_mode not in _get_current_dispatch_mode_stack():
            stack.enter_context(fake.fake_mode)
        yield


def in_new_fake_mode() -> FakeTensorMode:
    """New tensors are fake, and reading one gives a symbol."""
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


@contextmanager
def as_fake(metas: Sequence[Tensor]) -> Iterator[None]:
    """Turn meta tensors, in place, into fake ones on the CPU.

    torch cannot trace on the meta device: over a hundred ops lose their gradients there, and casts leave stray nodes.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(meta: Tensor) -> Tensor:
        return FakeTensor(mode, meta.detach(), torch.device("cpu"))

    with ExitStack() as stack:
        for meta in metas:
            twin = fake(meta).requires_grad_(meta.requires_grad)
            vars(twin).update(vars(meta), _is_param=isinstance(meta, nn.Parameter))
            if meta.is_leaf and meta.grad is not None:
                twin.grad = fake(meta.grad)
            swap(meta, twin)
            stack.callback(swap, meta, twin)
        if torch.get_default_device().type == "meta":
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def answering_reads(fakes: Sequence[Tensor], read: Callable[[Tensor], Any]) -> Iterator[None]:
    """`read` answers `.item()` and `bool()` on these tensors and on all that are computed from them."""
    modes = {tensor.fake_mode for tensor in fakes if isinstance(tensor, FakeTensor)}  # a compiler's own are in others
    _readers.append(reader := (modes, read))
    try:
        with _asking_readers:
            yield
    finally:
        _readers.remove(reader)


@Switch
def _asking_readers() -> Iterator[None]:
    def item(keys: Any, tensor: Tensor) -> Any:
        if isinstance(tensor, FakeTensor) and tensor.constant is None:
            for modes, read in tuple(_readers):
                if tensor.fake_mode in modes:
                    return read(tensor)
        return aten._local_scalar_dense.default.redispatch(keys & torch._C._after_autograd_keyset, tensor)

    with _overridden(aten._local_scalar_dense.default, item, ("AutogradCPU", "AutogradCUDA")):
        yield


def gpu_attention() -> Switch:
    """Trace attention with a GPU's kernels. A CPU's builds every score when there is dropout."""
    return _attention_as_on_gpu


@Switch
def _attention_as_on_gpu() -> Iterator[None]:
    op = aten.scaled_dot_product_attention.default

    def attention(_: Any, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if is_fake(query):
            return attention_as_on_gpu(query, *args, **kwargs)
        return op.decompose(query, *args, **kwargs)

    with _overridden(op, attention, ("AutogradCPU",)):
        yield


def is_overriding_kernels() -> bool:
    return _attention_as_on_gpu.is_on or _asking_readers.is_on


@contextmanager
def _overridden(op: Any, kernel: Callable[..., Any], keys: Sequence[str]) -> Iterator[None]:
    """A dispatch mode would be simpler, but Dynamo does not compile under one."""
    try:
        with _scoped_library("aten", "IMPL") as library:
            for key in keys:
                library.impl(op, torch.compiler.disable(kernel), key, with_keyset=True)
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()
