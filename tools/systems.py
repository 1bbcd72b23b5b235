"""The ways to run a workload that the benchmark compares. Each gives what to call in place of its step or its model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import lowtide
from golden.case import Case, Workload
from golden.full_size import Head


class DoesNotApply(Exception):
    """The system is not installed, or has nothing for this workload."""


def _liger(work: Workload, case: Case) -> Any:
    try:
        from liger_kernel import transformers as kernels
    except ImportError:
        raise DoesNotApply("liger-kernel is not installed") from None
    model = work.model
    if isinstance(model, Head):
        loss = kernels.LigerFusedLinearCrossEntropyLoss()
        return lambda hidden, target: loss(model.head.weight, hidden, target)
    if getattr(getattr(model, "config", None), "model_type", None) != "llama":
        raise DoesNotApply("Liger has no kernel for it")
    kernels.apply_liger_kernel_to_llama(model=model)
    return work.step or model


def _through_lowtide(**options: Any) -> Callable[[Workload, Case], Any]:
    return lambda work, case: lowtide.apply_passes(work.step or work.model, **case.options | options, strict=True)


def _compiled(**options: Any) -> Callable[[Workload, Case], Any]:
    return lambda work, case: torch.compile(work.step or work.model, options=options)


SYSTEMS: dict[str, Callable[[Workload, Case], Any]] = {
    "eager": lambda work, case: work.step or work.model,
    "torch.compile": _compiled(),
    "auto_chunker": _compiled(**{"auto_chunker.enable": True}),
    "liger": _liger,
    "lowtide": _through_lowtide(),
    "lowtide_min": _through_lowtide(budget="min"),
    "lowtide_aten": _through_lowtide(executor="aten"),
}
