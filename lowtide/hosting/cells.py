"""The contents that a hosted tensor shares with its views."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, UntypedStorage

from lowtide.compat.storages import storage_at, tensor_on
from lowtide.hosting.homes import drop_pages, new_home
from lowtide.hosting.link import finish_transfers
from lowtide.policy import policy

# The cells that have a copy on their device.
kept_cells: weakref.WeakSet[Cell] = weakref.WeakSet()


class Cell:
    """`home` has the values, once they are multiplied by `factors`.

    A gradient comes with its `norm`, and leaves the factor of a clipping to its next reader. A frozen weight may have a
    copy that is `kept` on the device, which spares the link. A write ends both.
    """

    def __init__(self, home: Tensor, device: torch.device, norm: Tensor | None = None) -> None:
        self.home, self.device, self.norm = home, device, norm
        self.is_gradient = norm is not None
        self.factors: list[Tensor | float] = []
        self.kept: Tensor | None = None
        self._loans: weakref.WeakSet[Cell] = weakref.WeakSet()
        self._shown: Callable[[], UntypedStorage | None] = lambda: None

    @property
    def is_shown(self) -> bool:
        """Whether a plain tensor shares its home, through which it may change unnoticed."""
        return self._shown() is not None

    def to_read(self) -> UntypedStorage:
        self._apply_factors()
        return (self.home if self.kept is None else self.kept).untyped_storage()

    def to_write(self) -> UntypedStorage:
        self._apply_factors()
        self._end_copies()
        return self.home.untyped_storage()

    def to_show(self) -> UntypedStorage:
        """The home, for code on the host to read or write."""
        home = self.to_write()
        finish_transfers([self.device])
        shown = self._shown()
        if shown is None:
            self._shown = weakref.ref(shown := storage_at(home.data_ptr(), home.nbytes(), home))
        return shown

    def scale(self, factor: Tensor | float) -> None:
        self._end_copies()
        self.factors.append(factor.clone() if isinstance(factor, Tensor) else factor)

    def lent(self) -> Cell:
        """A cell that keeps the present values. It gets a home of its own only when this one is written."""
        self._apply_factors()
        loan = Cell(self.home, self.device)
        if self.is_shown:
            loan._move()
        else:
            self._loans.add(loan)
        return loan

    def keep(self) -> None:
        self._apply_factors()
        self.kept = tensor_on(self.home.untyped_storage().to(device=self.device), self.home)
        kept_cells.add(self)

    def let_go(self) -> None:
        self.kept = None
        kept_cells.discard(self)

    def _end_copies(self) -> None:
        self.norm = None
        if self.kept is not None:
            self.let_go()
        for loan in list(self._loans):
            loan._move()
        self._loans.clear()

    def _move(self) -> None:
        finish_transfers([self.device])
        old, self.home = self.home, new_home(self.home, self.device).copy_(self.home)
        drop_pages(old)
        drop_pages(self.home)

    def _apply_factors(self) -> None:
        if not self.factors:
            return
        flat = self.home.as_strided([self.home.numel()], [1])
        for rows in pieces_of(flat):
            flat[rows] = scaled(flat[rows].to(self.device), self.factors)
        self.factors = []
        drop_pages(flat)


def scaled(tensor: Tensor, factors: list[Tensor | float]) -> Tensor:
    for factor in factors:
        tensor.mul_(factor)
    return tensor


def pieces_of(tensor: Tensor, nbytes: int | None = None) -> Iterator[slice]:
    """Runs of its rows, each of about these bytes."""
    rows = max(1, (nbytes or policy().piece_bytes) * len(tensor) // max(1, tensor.nbytes))
    return (slice(start, start + rows) for start in range(0, len(tensor), rows))


def kept_bytes(device: torch.device) -> int:
    return sum(cell.home.nbytes for cell in kept_cells if cell.device == device)
