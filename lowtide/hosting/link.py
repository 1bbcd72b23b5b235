"""Copies between an accelerator and the host. Each direction has a stream, since the link carries both at once."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from lowtide.hosting.homes import drop_pages, read_ahead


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


class CopyLater:
    """A CPU's transfer in. The system reads the file meanwhile, and the wait copies."""

    def __init__(self, target: Tensor, home: Tensor) -> None:
        self._target, self._home = target, home
        read_ahead(home)

    def wait(self, *, on_host: bool = False) -> Tensor:
        self._target.copy_(self._home)
        drop_pages(self._home)
        return self._target


class Copied(NamedTuple):
    """A CPU's transfer out, which has ended when its start returns."""

    home: Tensor

    def wait(self, *, on_host: bool = False) -> Tensor:
        return self.home


Transfer = Copy | CopyLater | Copied


def going_out(home: Tensor, tensor: Tensor) -> Transfer:
    if not tensor.is_cpu:
        return Copy(home, tensor, _link(tensor.device).outward)
    drop_pages(home.copy_(tensor))
    return Copied(home)


def coming_in(home: Tensor, device: torch.device) -> Transfer:
    tensor = torch.empty_like(home, device=device)
    return CopyLater(tensor, home) if tensor.is_cpu else Copy(tensor, home, _link(tensor.device).inward)


def finish_transfers(devices: Iterable[torch.device]) -> None:
    """Make the host wait for every transfer that has started."""
    for link in (_link(device) for device in devices if device.type != "cpu"):
        link.outward.wait_stream(link.inward)
        link.outward.synchronize()


@cache
def _link(device: torch.device) -> _Link:
    return _Link(torch.Stream(device), torch.Stream(device))
