"""`lowtide.fit`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lowtide.progress import progress
from lowtide.runtime.held import usable_bytes
from lowtide.runtime.job import Job
from lowtide.sizing.answer import Fit
from lowtide.sizing.compiled import with_lowtide
from lowtide.sizing.training import Training
from lowtide.sizing.uncompiled import in_eager
from lowtide.target.gpus import CARDS

# As transformers' Trainer makes them.
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adafactor": torch.optim.Adafactor,
    "sgd": torch.optim.SGD,
}


def fit(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    card: str = "h100",
    optimizer: str | Callable[[list[nn.Parameter]], Optimizer] = "adamw",
    accumulation: int = 1,
    autocast: torch.dtype | None = None,
) -> Fit:
    """Estimate what training on `model(*args, **kwargs)` needs of `card`: in eager, checkpointed, and with lowtide.

    The model and its arguments are on the meta device, and stay as they are. Its output is its loss, or has that first.
    `optimizer` is a name, or a function from weights to an optimizer. No GPU is needed.
    """
    if not isinstance(model, nn.Module) or not isinstance(args, (tuple, list)):
        raise TypeError("fit takes an nn.Module, a tuple of its arguments, and a dict of its keyword arguments")
    if (name := str(card).lower()) not in CARDS:
        raise ValueError(f"unknown card {card!r}; the known ones are {', '.join(CARDS)}")
    if isinstance(optimizer, str) and optimizer not in OPTIMIZERS:
        raise ValueError(f"unknown optimizer {optimizer!r}; give a function, or one of {', '.join(OPTIMIZERS)}")
    if type(accumulation) is not int or accumulation < 1:
        raise ValueError(f"accumulation must be a count of batches, not {accumulation!r}")
    make = OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer
    training = Training(model, args, kwargs or {}, CARDS[name], make, accumulation, autocast)
    if not all(each.is_meta for each in training.tensors):
        raise ValueError('fit takes tensors without data: make the model and its inputs under torch.device("meta")')
    if not training.weights:
        raise ValueError("the model has no weight to train")
    with progress("lowtide fit", total=3) as bar:
        with training.running(with_state=True) as (twin, _):
            job, usable = Job.of(twin.weights), usable_bytes(torch.device("cpu"), 0, has_data=False)
        eager = in_eager(training, job, checkpoints=False)
        assert eager
        bar.advance("checkpointing")
        checkpointing = in_eager(training, job, checkpoints=True)
        bar.advance("lowtide")
        return Fit(name, usable, eager, checkpointing, *with_lowtide(training, job, usable))
