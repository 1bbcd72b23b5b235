"""What the ops of `graph/transfers.py` do when they run."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide.execute.codegen import Runnable
from lowtide.graph.sizes import Sizes
from lowtide.hosting.cells import Cell
from lowtide.hosting.homes import new_home as new_home
from lowtide.hosting.link import Transfer, coming_in, finish_transfers, going_out
from lowtide.hosting.tensor import Hosted, lent, to_read, to_write


def start_out(home: Tensor, tensor: Tensor) -> Transfer:
    return going_out(to_write(home), tensor)


def wait_out(
    going: Transfer, tensor: Tensor, *, on_host: bool = False, hosted: bool = False, norm: Tensor | None = None
) -> Tensor:
    home = going.wait(on_host=on_host)
    return Hosted(Cell(home, tensor.device, norm)) if hosted else home


def start_in(home: Tensor, device: torch.device) -> Transfer:
    return coming_in(to_read(home), device)


def wait_in(coming: Transfer, home: Tensor, *, on_host: bool = False) -> Tensor:
    return coming.wait(on_host=on_host)


def lend(tensor: Tensor) -> Tensor:
    return lent(tensor) if isinstance(tensor, Hosted) else tensor.clone()


def finishing_transfers(run: Runnable, devices: Collection[torch.device]) -> Runnable:
    """Wrap `run` so that the caller may use its homes afterwards, even to save a checkpoint after an error."""

    def finishing(inputs: list[Any], sizes: Sizes) -> Sequence[Any]:
        try:
            return run(inputs, sizes)
        finally:
            finish_transfers(devices)

    def pausing(inputs: list[Any], sizes: Sizes) -> Any:
        try:
            return (yield from run(inputs, sizes))
        finally:
            finish_transfers(devices)

    return pausing if inspect.isgeneratorfunction(run) else finishing
