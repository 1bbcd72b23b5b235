"""The quickest way to call an op from Python."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowtide.compat.schemas import OpOverload

aten = torch.ops.aten

# torch's own bindings skip the boxing of arguments, which is most of a view's time. Each of these has one meaning for
# the positional arguments of its overload.
_BINDINGS: dict[Any, Any] = {
    aten.reshape.default: Tensor.reshape,
    aten.permute.default: Tensor.permute,
    aten.expand.default: Tensor.expand,
    aten.t.default: Tensor.t,
    aten.transpose.int: Tensor.transpose,
    aten.unsqueeze.default: Tensor.unsqueeze,
    aten.select.int: Tensor.select,
    aten.detach.default: Tensor.detach,
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.addmm.default: torch.addmm,
}


def quickest(target: Any, *, has_keywords: bool) -> Any:
    if type(target) is not OpOverload:
        return target
    return target._op if has_keywords else _BINDINGS.get(target, target._op)
