"""torch's functional collectives, as a traced graph has them."""

from __future__ import annotations

from typing import Any

import torch
from torch import distributed

from lowtide.compat.dispatch import tree_map
from lowtide.compat.schemas import OpOverload

_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def is_collective(target: Any) -> bool:
    """The wait for one counts."""
    return isinstance(target, OpOverload) and target.namespace in _NAMESPACES


def is_wait(target: Any) -> bool:
    return is_collective(target) and target.overloadpacket.__name__ == "wait_tensor"


def waited_for(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The result shares no memory with an argument."""
    if is_wait(op):
        return op(*args, **kwargs).clone()
    wait = torch.ops._c10d_functional.wait_tensor
    return tree_map(lambda each: wait(each) if torch.is_tensor(each) else each, op(*args, **kwargs))
