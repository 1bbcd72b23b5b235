"""Learns of the optimizers that step outside the compiled code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lowtide.patching import Need, declare

# How often each has stepped.
stepped: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
listeners: list[Callable[[Optimizer], None]] = []


def after_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        stepped[optimizer] = stepped.get(optimizer, 0) + 1
        for listener in listeners:
            listener(optimizer)


declare("a hook after every optimizer's step", lambda: register_optimizer_step_post_hook(after_step), Need.OPTIMIZERS)
