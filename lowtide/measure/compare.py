"""What "the same as eager" means.

A result passes when its error against a float64 run is at most twice eager's own, plus one rounding of
the reference's size. That is checked for the RMS and, since an RMS hides one bad shard, for the largest
error. There is no absolute tolerance: it would accept zeros in place of a small gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowtide.measure.results import named_leaves

# A float64 result has no better reference, so eager's error reads as zero. This leaves room to reorder a sum.
FLOAT64_ROUNDINGS = 1024


@dataclass(frozen=True)
class Mismatch:
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name or 'result'}: {self.reason}"


def compare(actual: Any, eager: Any, reference: Any) -> list[Mismatch]:
    """Where `actual` is not the same as `eager`. Each is a tensor or a nest; `reference` is from the float64 run."""
    got, wanted, exact = named_leaves(actual), named_leaves(eager), named_leaves(reference)
    mismatches = [Mismatch(name, "eager has no such result") for name in got if name not in wanted]
    for name in wanted:
        if name not in got:
            mismatches.append(Mismatch(name, "missing"))
        elif reason := _difference(got[name], wanted[name], exact.get(name)):
            mismatches.append(Mismatch(name, reason))
    return mismatches


def assert_same(actual: Any, eager: Any, reference: Any) -> None:
    if mismatches := compare(actual, eager, reference):
        raise AssertionError("not the same as eager:" + "".join(f"\n  {mismatch}" for mismatch in mismatches))


def _difference(actual: Any, eager: Any, reference: Any) -> str | None:
    if isinstance(actual, float) and isinstance(eager, float):
        # A Python float here is most often the `.item()` of a float32 tensor, so judge it as one.
        actual, eager = torch.tensor(actual, dtype=torch.float32), torch.tensor(eager, dtype=torch.float32)
        reference = torch.tensor(reference, dtype=torch.float64)
    if isinstance(actual, Tensor) and isinstance(eager, Tensor):
        return _tensor_difference(actual, eager, reference)
    if isinstance(actual, Tensor) or isinstance(eager, Tensor) or actual != eager:
        return f"{_describe(actual)} where eager has {_describe(eager)}"
    return None


def _describe(leaf: Any) -> str:
    return "a tensor" if isinstance(leaf, Tensor) else repr(leaf)


def _tensor_difference(actual: Tensor, eager: Tensor, reference: Any) -> str | None:
    for attribute in ("shape", "dtype", "device", "layout"):
        if getattr(actual, attribute) != getattr(eager, attribute):
            return f"{attribute} {getattr(actual, attribute)} where eager has {getattr(eager, attribute)}"
    if not (eager.is_floating_point() or eager.is_complex()):
        wrong = int((_flat(actual) != _flat(eager)).sum())
        return f"{wrong} of {eager.numel()} elements differ" if wrong else None
    if not isinstance(reference, Tensor) or reference.shape != eager.shape:
        return "the float64 run has no such result"
    return _float_difference(_flat(actual), _flat(eager), _flat(reference))


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)


def _float_difference(actual: Tensor, eager: Tensor, reference: Tensor) -> str | None:
    for kind, test in (("NaN", torch.isnan), ("+inf", torch.isposinf), ("-inf", torch.isneginf)):
        if wrong := int((test(actual) != test(eager)).sum()):
            return f"{kind} differs from eager in {wrong} of {eager.numel()} places"
    limits = torch.finfo(eager.dtype)
    # A mask's `finfo(dtype).min` is a different number in the float64 run. That difference would hide every real error.
    measurable = eager.isfinite() & (reference.abs() < limits.max)
    if not measurable.all():
        if wrong := int(((actual != eager) & eager.isfinite() & ~measurable).sum()):
            return f"{wrong} elements differ from eager where the float64 run is out of range"
        actual, eager, reference = actual[measurable], eager[measurable], reference[measurable]
    if not eager.numel():
        return None
    rounding = limits.eps * (FLOAT64_ROUNDINGS if eager.dtype == torch.float64 else 1)
    reference = reference.double()
    actual_error, eager_error = actual.double() - reference, eager.double() - reference
    for kind, size in _SIZES.items():
        error, own = size(actual_error), size(eager_error)
        allowed = 2 * own + rounding * size(reference)
        if error > allowed:
            return f"{kind} error {error:.3g} is over the {allowed:.3g} allowed (eager's own is {own:.3g})"
    return None


def _largest(values: Tensor) -> float:
    return float(values.abs().max())


def _rms(values: Tensor) -> float:
    scale = _largest(values) or 1.0  # so that squares neither overflow nor vanish
    return scale * float((values / scale).square().mean().sqrt())


_SIZES: dict[str, Callable[[Tensor], float]] = {"RMS": _rms, "largest": _largest}
