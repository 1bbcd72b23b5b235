"""Tensors that get their memory later, and the two places where torch takes one without dispatching an op."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import orig_code_map
from torch._dynamo.variables.builder import VariableBuilder
from torch._subclasses.fake_tensor import unset_fake_temporarily

T = TypeVar("T", bound=Tensor)

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl

_library = torch.library.Library("aten", "IMPL")


def hollow(cls: type[T], like: Tensor, device: torch.device) -> T:
    """A tensor with no memory. C++ that asks for its address gets an error, and not a null pointer."""
    offset = like.storage_offset()
    tensor = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), offset, dtype=like.dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor  # type: ignore[return-value]


def adopt(tensor: Tensor, plain: Tensor) -> None:
    """Give `tensor` the memory, shape and strides of `plain`. Its class, history and version stay."""
    with torch._C._DisableTorchDispatch():
        tensor.data = plain


def without_class(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same memory, unknown to autograd."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        return torch.ops.aten.alias.default(tensor)


@contextmanager
def on_real_tensors() -> Iterator[None]:
    """Compute as the forward would have, whatever autocast, transform or fake mode the reader is in."""
    with (
        unset_fake_temporarily(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
    ):
        yield


def before_assigning_data(prepare: Callable[[Tensor], None]) -> None:
    """`a.data = b` copies `b`'s pointer and tells neither class. But first it asks whether their types agree.

    That question is an op, and only tensors with a `__torch_dispatch__` have the key that it is caught at.
    """
    name, key = "_has_compatible_shallow_copy_type", "PythonTLSSnapshot"
    ask = torch.library.get_kernel(f"aten::{name}", key)

    @torch.compiler.disable
    def prepared(keys: Any, target: Tensor, source: Tensor) -> bool:
        prepare(target)
        prepare(source)
        return ask.call_boxed(keys, target, source)

    _library.impl(name, prepared, key, with_keyset=True)


def compile_as_attribute(cls: type[Tensor], name: str) -> None:
    """Have Dynamo give graphs `tensor.<name>` for an argument of this class, and not break the graph at each use.

    Guards read the attribute too, even for an `isinstance`. So a tensor that the code only hands on stays opaque, and
    so does one that crosses a graph break, where wrappers such as accelerate's look at every output.
    """

    def wrap(builder: Any, tensor: Tensor) -> Any:
        output = builder.tx.output
        if output.should_exit or (_is_past_a_graph_break() and not output.root_tx.one_graph):
            return builder.wrap_user_defined(tensor)
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        variable = VariableBuilder(builder.tx, AttrSource(builder.source, name))(getattr(tensor, name))
        variable.source = builder.source  # what the code returns or compares is the object that it was given
        return variable

    for traces_numpy in (False, True):
        VariableBuilder._type_dispatch_impl(traces_numpy)[cls] = wrap


def _is_past_a_graph_break() -> bool:
    """Whether the frame that Dynamo is tracing was called by code that Dynamo wrote."""
    return any(frame.f_code in orig_code_map for frame, _ in traceback.walk_stack(None))
