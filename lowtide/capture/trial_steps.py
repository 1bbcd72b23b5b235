"""Small steps that show whether lowtide works with a torch that is newer than any tested one."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowtide.capture.function import compile_function
from lowtide.options import Options

Compile = Callable[[Any], Any]


@cache
def failure_of_small_steps(executor: str) -> Exception | None:
    """Some private names are first used while a step runs, when it is too late to run it unrewritten.

    A name that stays may also behave otherwise, so the results are compared with eager's.
    """
    options = Options(executor=executor, shard_size=24, strict=True, quiet=True)
    try:
        with torch.device("cpu"), torch.inference_mode(False), torch.enable_grad():
            for trial in (_gradients, _updates):
                ours, eagers = trial(lambda function: compile_function(function, options)), trial(lambda same: same)
                torch.testing.assert_close(ours, eagers, rtol=1e-4, atol=1e-5)
    except Exception as error:
        return error
    return None


def _wave(*shape: int) -> Tensor:
    """Uneven numbers that leave the user's generator alone."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).sin().view(shape)


def _loss(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    logits = hidden.relu() @ weight.T
    return F.cross_entropy(logits, torch.arange(len(hidden))), logits


def _gradients(compiled: Compile) -> list[Any]:
    weight, loss = _wave(4096, 8).requires_grad_(), compiled(_loss)
    for _ in range(2):  # the second adds to a gradient
        value, logits = loss(_wave(64, 8), weight)
        value.backward()
    return [value.detach(), logits.detach().clone(), weight.grad]


def _updates(compiled: Compile) -> list[Any]:
    weight = nn.Parameter(_wave(64, 8))
    optimizer = torch.optim.SGD([weight], lr=0.5, momentum=0.9)

    @compiled
    def step(hidden: Tensor) -> None:
        _loss(hidden, weight)[0].backward()
        optimizer.step()
        optimizer.zero_grad()

    for rate in (0.5, 0.25):
        optimizer.param_groups[0]["lr"] = rate
        step(_wave(32, 8))
    return [weight.detach(), optimizer.state[weight]["momentum_buffer"]]
