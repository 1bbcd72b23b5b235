"""The places where torch takes a `LazyTensor` without dispatching an op to it."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import orig_code_map
from torch._dynamo.variables.builder import VariableBuilder
from torch.library import _scoped_library
from torch.multiprocessing.reductions import reduce_tensor

from lowtide.capture.patches.intercept import is_in_our_call, may_break_graph
from lowtide.lazy.tensor import LazyTensor
from lowtide.patching import Need, declare, wrapping


@contextmanager
def _settling_before_assigning_data() -> Iterator[None]:
    """`a.data = b` copies `b`'s pointer and tells neither class. But first it asks whether their types agree.

    That question is an op, and only tensors with a `__torch_dispatch__` have the key that it is caught at.
    """
    name, key = "_has_compatible_shallow_copy_type", "PythonTLSSnapshot"
    ask = torch.library.get_kernel(f"aten::{name}", key)

    @torch.compiler.disable
    def settle_and_ask(keys: Any, target: Tensor, source: Tensor) -> bool:
        _settle([target, source])
        return ask.call_boxed(keys, target, source)

    with _scoped_library("aten", "IMPL") as library:
        library.impl(name, settle_and_ask, key, with_keyset=True)
        yield
        _settle(gc.get_objects())  # without this patch, a tensor that still waits would hand over a null pointer


def _settle(objects: list[Any]) -> None:
    for each in objects:
        if type(each) is LazyTensor:
            each.settle()


def _as_plain_argument(builder: Any, tensor: LazyTensor) -> Any:
    """Dynamo gives its graph `tensor.plain` for such an argument, and does not break the graph at each use.

    Guards read the attribute too, even for an `isinstance`. So a tensor that the code only hands on stays opaque, and
    so does one that crosses a graph break, where wrappers such as accelerate's look at every output. Our own
    compiled code leaves it opaque too, so that it goes on recording.
    """
    output = builder.tx.output
    goes_on_recording = is_in_our_call() and may_break_graph()
    if output.should_exit or ((goes_on_recording or _is_past_a_graph_break()) and not output.root_tx.one_graph):
        return builder.wrap_user_defined(tensor)
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    variable = VariableBuilder(builder.tx, AttrSource(builder.source, "plain"))(tensor.plain)
    variable.source = builder.source  # what the code returns or compares is the object that it was given
    return variable


def _is_past_a_graph_break() -> bool:
    """Whether the frame that Dynamo is tracing was called by code that Dynamo wrote."""
    return any(frame.f_code in orig_code_map for frame, _ in traceback.walk_stack(None))


def _for_another_process(tensor: LazyTensor) -> Any:
    return reduce_tensor(tensor._leaf() if tensor.is_leaf else tensor)


def _exported(to_dlpack: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    _settle([tensor])
    return to_dlpack(tensor, *args, **kwargs)


@contextmanager
def _listed(handler: Any, *tables: Any) -> Iterator[None]:
    for table in tables:
        table[LazyTensor] = handler
    yield
    for table in tables:
        del table[LazyTensor]


declare("aten::_has_compatible_shallow_copy_type", _settling_before_assigning_data, Need.LAZY_OUTPUTS)
for _owner in (torch, torch.utils.dlpack):
    declare(
        f"{_owner.__name__}.to_dlpack",
        partial(wrapping, _owner, "to_dlpack", _exported, lambda: True),
        Need.LAZY_OUTPUTS,
    )
declare(
    "VariableBuilder._type_dispatch",
    lambda: _listed(_as_plain_argument, *map(VariableBuilder._type_dispatch_impl, (False, True))),
    Need.LAZY_OUTPUTS,
)
declare(
    "ForkingPickler._extra_reducers",
    lambda: _listed(_for_another_process, vars(ForkingPickler)["_extra_reducers"]),
    Need.LAZY_OUTPUTS,
)
