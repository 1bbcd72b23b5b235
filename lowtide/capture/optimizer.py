"""Compiling an optimizer in place: it gets a `step` of its own, and keeps its class."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lowtide.capture.offloading import offload_if_chosen
from lowtide.capture.update import Update, plain_step, uninterrupted
from lowtide.compat.optimizers import SchedulerAware, note_step, without_schedulers_wrapper
from lowtide.options import Options
from lowtide.runtime.optimizers import weights_of
from lowtide.runtime.placement import choose_among


def compile_optimizer(optimizer: Optimizer, options: Options) -> Optimizer:
    for kind in filter(options.offloads, ("activations", "gradients", "weights")):
        raise ValueError(f'an optimizer cannot move {kind}: give offload="{kind}" to the model or the whole step')
    CompiledStep(optimizer, options).install()
    choose_among(weights_of(optimizer), options)
    offload_if_chosen(optimizer)
    return optimizer


class CompiledStep(SchedulerAware):
    """An optimizer's `step`, which runs its `Update`.

    Pickled optimizers name this class and the keys of its state, so both must stay. `replaced` is the `step` that the
    instance had of its own, if any.
    """

    def __init__(self, optimizer: Optimizer, options: Options) -> None:
        present = vars(optimizer).get("step")
        replaced = present.replaced if isinstance(present, CompiledStep) else without_schedulers_wrapper(optimizer)
        self.__setstate__({"optimizer": optimizer, "options": asdict(options), "replaced": replaced})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        note_step(self.optimizer)
        call = self.optimizer, self.replaced, args, kwargs
        if torch.compiler.is_dynamo_compiling():
            return plain_step(*call)
        # GradScaler sets `found_inf` on a fused optimizer, for the fused kernel to read. That kernel makes no
        # temporary, so run it as it is.
        if hasattr(self.optimizer, "found_inf"):
            return uninterrupted(partial(plain_step, self.optimizer, self.replaced), args, kwargs)
        offload_if_chosen(self.optimizer)
        return self._update(*call)

    def install(self) -> None:
        vars(self.optimizer).update(step=self, __getstate__=self.state_of_optimizer)

    def state_of_optimizer(self) -> dict[str, Any]:
        """Stands in for `Optimizer.__getstate__`, which leaves the instance's attributes out of every copy."""
        state = type(self.optimizer).__getstate__(self.optimizer)
        return {**state, "step": self, "__getstate__": self.state_of_optimizer}

    @property
    def __self__(self) -> Optimizer:
        return self.optimizer

    @property
    def __func__(self) -> Callable[..., Any]:
        return type(self.optimizer).step

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.replaced or self.__func__.__get__(self.optimizer))

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "options": asdict(self.options), "replaced": self.replaced}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.optimizer: Optimizer = state["optimizer"]
        self.replaced: Callable[..., Any] | None = state["replaced"]
        self.options = Options(**state["options"])
        self._update = Update(self.options)
