"""What the ops of `graph/transfers.py` do when they run.

An accelerator has a stream for each direction, since its link carries both at once. A CPU copies for itself.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide.execute.codegen import Runnable
from lowtide.execute.homes import drop_pages, read_ahead
from lowtide.execute.homes import new_home as new_home
from lowtide.graph.sizes import Sizes


class _Link(NamedTuple):
    inward: torch.Stream
    outward: torch.Stream


class Copy:
    """A transfer that is under way on an accelerator. It holds both tensors, and waits before it lets go of them.

    So if an error drops it early, the allocator still cannot hand out a block that the copy is using.
    """

    _end: torch.Event | None = None

    def __init__(self, target: Tensor, source: Tensor, stream: torch.Stream) -> None:
        self._target, self._source = target, source
        self._worker = torch.accelerator.current_stream(stream.device)
        stream.wait_stream(self._worker)  # for the source's contents, and for the last user of the target's memory
        try:
            with stream:
                target.copy_(source, non_blocking=True)
        finally:
            self._end = stream.record_event()

    def wait(self, *, on_host: bool = False) -> Tensor:
        if self._end is not None:
            self._worker.wait_event(self._end)
            if on_host:
                self._end.synchronize()
            self._end = None
        return self._target

    __del__ = wait


def start_out(home: Tensor, tensor: Tensor) -> Copy | Tensor:
    if not tensor.is_cpu:
        return Copy(home, tensor, _link(tensor.device).outward)
    drop_pages(home.copy_(tensor))
    return home


def wait_out(going: Copy | Tensor, tensor: Tensor, *, on_host: bool = False) -> Tensor:
    return going.wait(on_host=on_host) if isinstance(going, Copy) else going


def start_in(home: Tensor, device: torch.device) -> Copy | Tensor:
    tensor = torch.empty_like(home, device=device)
    if not tensor.is_cpu:
        return Copy(tensor, home, _link(tensor.device).inward)
    read_ahead(home)
    return tensor


def wait_in(coming: Copy | Tensor, home: Tensor, *, on_host: bool = False) -> Tensor:
    return coming.wait(on_host=on_host) if isinstance(coming, Copy) else coming.copy_(home)


def fetch(home: Tensor, device: torch.device) -> Tensor:
    """A copy of `home` on `device`. The host may change `home` afterwards."""
    return torch.empty_like(home, device=device).copy_(home)


def evict(tensor: Tensor) -> Tensor:
    """A new home with `tensor`'s contents, which the host may read."""
    home = new_home(tensor, lasts=True).copy_(tensor)
    drop_pages(home)
    return home


def finish_transfers(devices: Collection[torch.device]) -> None:
    """Make the host wait for every transfer that has started."""
    for link in (_link(device) for device in devices if device.type != "cpu"):
        link.outward.wait_stream(link.inward)
        link.outward.synchronize()


def finishing_transfers(run: Runnable, devices: Collection[torch.device]) -> Runnable:
    """Wrap `run` so that the caller may use its homes afterwards, even to save a checkpoint after an error."""

    def finishing(inputs: list[Any], sizes: Sizes) -> Sequence[Any]:
        try:
            return run(inputs, sizes)
        finally:
            finish_transfers(devices)

    return finishing


@cache
def _link(device: torch.device) -> _Link:
    return _Link(torch.Stream(device), torch.Stream(device))
