"""Weights that backward reads although eager saves only something made from them, as autocast's cast.

The caller may change such a weight before backward. So forward takes a copy-on-write clone of it, a *loan*, which has
no memory of its own unless that happens. torch takes any request for a writable address as a write, and generated
kernels make those, so a loan is set aside while one of lowtide's graphs only reads its weight.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage, nn

from lowtide.compat.autograd import after_this_backward, version_of
from lowtide.compat.borrowing import address_of, lazy_clone
from lowtide.compat.dataless import has_data

_loans: WeakKeyDictionary[UntypedStorage, WeakSet[Loan]] = WeakKeyDictionary()
_live: WeakSet[Loan] = WeakSet()
_lock = threading.RLock()


def can_be_lent(weight: Any) -> bool:
    """A clone keeps the whole storage, so the weight must be all of it."""
    if type(weight) is not nn.Parameter or weight.is_sparse or weight.untyped_storage().nbytes() != weight.nbytes:
        return False
    return not has_data(weight) or lazy_clone(weight) is not None


class Loan:
    def __init__(self, weight: Tensor) -> None:
        self.weight, self._version = weight.detach(), version_of(weight)
        self._clone: Tensor | None = None
        self.renew()
        with _lock:
            _loans.setdefault(weight.untyped_storage(), WeakSet()).add(self)
            _live.add(self)

    @property
    def value(self) -> Tensor | None:
        """The weight as forward read it. None if it was changed while the loan was set aside."""
        if self._clone is not None:
            return self._clone
        return self.weight if version_of(self.weight) == self._version else None

    def set_aside(self) -> bool:
        """Drop the clone, unless it has memory of its own by now."""
        if self._clone is None or address_of(self._clone) != address_of(self.weight):
            return False
        self._clone, self._version = None, version_of(self.weight)
        return True

    def renew(self) -> None:
        if (clone := lazy_clone(self.weight)) is None:
            clone = self.weight.clone()
        self._clone = clone

    def take_up_again(self) -> None:
        if self.value is self.weight:
            self.renew()


@contextmanager
def reading(inputs: Sequence[Any], written: Collection[int]) -> Iterator[None]:
    """Around a graph's forward, which writes to the inputs at `written`."""
    if not _live:
        yield
        return
    changed = set(_loans_on(inputs[position] for position in written))
    aside = [loan for loan in _loans_on(inputs) if loan not in changed and loan.set_aside()]
    try:
        yield
    finally:
        _take_up_again(aside)


def set_aside_for_backward(own: Iterable[Loan], saved: Iterable[Any]) -> None:
    """A backward may pause for hooks, so this lasts until all of it has run. Other calls may have loans on `saved`."""
    if _live:
        aside = WeakSet(loan for loan in _loans_on([*(each.weight for each in own), *saved]) if loan.set_aside())
        after_this_backward(partial(_take_up_again, aside))


def _take_up_again(loans: Iterable[Loan]) -> None:
    for loan in loans:
        loan.take_up_again()


def _loans_on(values: Iterable[Any]) -> list[Loan]:
    tensors = (each for each in values if type(each) in (Tensor, nn.Parameter) and not each.is_sparse)
    with _lock:
        return [loan for tensor in tensors for loan in _loans.get(tensor.untyped_storage(), ())]
