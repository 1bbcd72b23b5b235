"""The C++ objects behind a TorchScript module, and tensors without data to run it on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.jit import ScriptModule

__all__ = ["Attribute", "FakeTensorMode", "attributes", "has_hooks", "node_kinds", "share_members", "unwarmed_forward"]


@dataclass(frozen=True)
class Attribute:
    """A parameter, buffer, flag or other attribute. Reading a list or a dict gives a copy."""

    path: str
    get: Callable[[], Any]
    set: Callable[[Any], None]


def attributes(module: ScriptModule) -> list[Attribute]:
    return list(_attributes(module._c, ""))


def _attributes(owner: Any, prefix: str) -> Iterator[Attribute]:
    for name, value in torch._C._jit_debug_module_iterators(owner)["named_attributes"]:  # type: ignore[attr-defined]
        if isinstance(value, torch._C.ScriptModule):
            yield from _attributes(value, f"{prefix}{name}.")
        else:
            yield Attribute(prefix + name, partial(owner.getattr, name), partial(owner.setattr, name))


def unwarmed_forward(module: ScriptModule) -> Callable[..., Any]:
    """`forward` with an executor of its own. One that has run has fused kernels, which bypass the dispatcher."""
    function = torch._C._create_function_from_graph("forward", module.inlined_graph)
    return partial(function, module._c)


def node_kinds(module: ScriptModule) -> set[str]:
    graph = module.inlined_graph  # a new object, which must outlive its blocks
    blocks: list[Any] = [graph]
    kinds = set()
    while blocks:
        for node in blocks.pop().nodes():
            kinds.add(node.kind())
            blocks.extend(node.blocks())
    return kinds


def has_hooks(module: ScriptModule) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def share_members(wrapper: torch.nn.Module, module: ScriptModule) -> None:
    """Give `wrapper` the very tables of parameters, buffers and submodules that `module` has."""
    module = getattr(module, "_actual_script_module", module)  # a traced module is itself a wrapper
    vars(wrapper).update(_parameters=module._parameters, _buffers=module._buffers, _modules=module._modules)
