"""The C++ objects behind a TorchScript module, and tensors without data to run it on."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.jit import ScriptModule

__all__ = [
    "COMPARE",
    "Attribute",
    "FakeTensorMode",
    "attributes",
    "has_hooks",
    "node_kinds",
    "share_members",
    "unwarmed_forward",
]

_NUMBERS: dict[str, Callable[[torch.Tensor], Any]] = {
    "aten::item": torch.Tensor.item,
    "aten::Float": float,
    "aten::Int": int,
}
_OPERANDS = ("prim::Constant", "prim::GetAttr")  # they may stand between a read and its comparison
_COMPARISONS = {f"aten::{name}": getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


def _compare(tensor: torch.Tensor, other: Any, number: str, comparison: str, side: int) -> bool:
    operands = [other]
    operands.insert(side, _NUMBERS[number](tensor))
    return _COMPARISONS[comparison](*operands)


# A read and the comparison after it as one op, whose result is much steadier than the number.
_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("compare_item(Tensor tensor, Scalar other, str number, str comparison, int side) -> bool")
_library.impl("compare_item", _compare, "CompositeExplicitAutograd")
COMPARE = torch.ops.lowtide.compare_item.default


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
    graph = module.inlined_graph
    steps = ([node for node in nodes if node.kind() not in _OPERANDS] for nodes in _blocks(graph))
    for read, comparison in [pair for nodes in steps for pair in pairwise(nodes) if _is_only_compared(*pair)]:
        _join(graph, read, comparison)
    return partial(torch._C._create_function_from_graph("forward", graph), module._c)


def _is_only_compared(read: Any, comparison: Any) -> bool:
    if read.kind() not in _NUMBERS or comparison.kind() not in _COMPARISONS:
        return False
    users = [use.user for use in read.output().uses()]
    is_of_a_tensor = read.inputsAt(0).type().kind() == "TensorType"
    return is_of_a_tensor and users == [comparison] and comparison.output().type().kind() == "BoolType"


def _join(graph: Any, read: Any, comparison: Any) -> None:
    side = read.output().uses()[0].offset
    with graph.insert_point_guard(comparison):
        settings = [graph.insertConstant(each) for each in (read.kind(), comparison.kind(), side)]
        joined = graph.insertNode(
            graph.create(COMPARE.name(), [read.inputsAt(0), comparison.inputsAt(1 - side), *settings])
        )
    joined.copyMetadata(comparison).output().setType(comparison.output().type())
    comparison.replaceAllUsesWith(joined)
    comparison.destroy()
    read.destroy()


def node_kinds(module: ScriptModule) -> set[str]:
    graph = module.inlined_graph  # a new object, which must outlive its blocks
    return {node.kind() for nodes in _blocks(graph) for node in nodes}


def _blocks(block: Any) -> Iterator[list[Any]]:
    """The nodes of this graph or block, and of each block inside it."""
    yield (nodes := list(block.nodes()))
    for inner in (inner for node in nodes for inner in node.blocks()):
        yield from _blocks(inner)


def has_hooks(module: ScriptModule) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def share_members(wrapper: torch.nn.Module, module: ScriptModule) -> None:
    """Give `wrapper` the very tables of parameters, buffers and submodules that `module` has."""
    module = getattr(module, "_actual_script_module", module)  # a traced module is itself a wrapper
    vars(wrapper).update(_parameters=module._parameters, _buffers=module._buffers, _modules=module._modules)
