"""float64 forms of the ATen ops whose kernels lack that type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    """The experts of a mixture. A matrix is cut into groups at `offs`; what lies past the last is undefined."""
    if bias is not None:
        raise NotImplementedError("a grouped matmul with a bias")
    if offs is None:
        return a @ b
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if a.dim() == b.dim():
        return torch.stack([a[:, group] @ b[group] for group in groups])
    result = a.new_zeros(a.size(-2), b.size(-1))
    for index, group in enumerate(groups):
        if a.dim() == 2:
            result[group] = a[group] @ b[index]
        else:
            result[:, group] = a[index] @ b[:, group]
    return result


def _unscale(gradients: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """This and the next are GradScaler's, which insist on float32 for its own state."""
    found = found_inf.float()
    aten._amp_foreach_non_finite_check_and_unscale_(gradients, found, inv_scale.float())
    found_inf.copy_(found)


def _update_scale(scale: Tensor, streak: Tensor, found_inf: Tensor, *settings: Any) -> Tensor:
    return scale.copy_(aten._amp_update_scale_(scale.float(), streak, found_inf.float(), *settings))


FLOAT64_FORMS: dict[Any, Callable[..., Any]] = {
    aten._grouped_mm.default: _grouped_mm,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten._amp_update_scale_.default: _update_scale,
}
