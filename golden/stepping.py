"""Running a workload's step, under any compiler or none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from golden.case import Case, Workload
from lowtide.measure.reference import in_float64, recorded_draws, widen_in_place
from lowtide.measure.results import named_leaves, snapshot, training_state

# Not 1, which would hide a backward that ignores its incoming gradient.
UPSTREAM = 0.37
SEED = 1234


class Stepper:
    """Calling it runs one step. `prepare` compiles the workload's step function, or else its model."""

    def __init__(self, work: Workload, prepare: Callable[[Any], Any] = lambda eager: eager) -> None:
        self.work = work
        self.target = prepare(work.step or work.model)
        tensors = [leaf for leaf in named_leaves([work.args, work.kwargs]).values() if isinstance(leaf, torch.Tensor)]
        self.tensors = tensors + (list(work.model.parameters()) if work.model is not None else [])

    def __call__(self) -> None:
        self._run()
        self._drop_gradients()

    def results(self) -> dict[str, Any]:
        """Step from a fixed seed, and copy all that was returned or changed."""
        work = self.work
        torch.manual_seed(SEED)
        if work.optimizer:
            self()  # the first step only creates the optimizer's state; the second uses it
        results = {"output": self._run(), **training_state(work.model, [*work.args, work.kwargs])}
        if work.step and work.model is not None:
            results |= dict(work.model.named_parameters())
        if work.optimizer:
            results["optimizer"] = work.optimizer.state_dict()["state"]
        results = snapshot(results)
        self._drop_gradients()
        return results

    def _run(self) -> Any:
        output = self.target(*self.work.args, **self.work.kwargs)
        if not self.work.step:
            (UPSTREAM * self.work.loss(output)).backward()
        return output

    def _drop_gradients(self) -> None:
        if not self.work.step:  # a step function decides that for itself
            for tensor in self.tensors:
                tensor.grad = None


def eager_and_float64_results(case: Case, device: str = "cpu", scale: int = 1) -> tuple[dict[str, Any], dict[str, Any]]:
    eager, wide = Stepper(case.build(device, scale)), Stepper(case.build(device, scale))
    with recorded_draws() as draws:
        results = eager.results()
    for target in (wide.work.model, *wide.tensors):
        widen_in_place(target)
    with in_float64(draws):
        return results, wide.results()
