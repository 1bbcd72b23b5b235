"""Weights that backward reads although eager saves only something made from them, as autocast's cast.

The caller may change such a weight before backward. So forward saves a copy-on-write clone of it, a *loan*, which has
no memory of its own unless that happens.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from lowtide.compat.borrowing import borrow
from lowtide.compat.dataless import has_data, is_plain_fake
from lowtide.hosting.tensor import Hosted, lent


def can_be_lent(weight: Any) -> bool:
    """A clone keeps the whole storage, so the weight must be all of it."""
    if isinstance(weight, Hosted):
        return True
    is_plain = type(weight) is nn.Parameter or (is_plain_fake(weight) and isinstance(weight, nn.Parameter))
    if not is_plain or weight.is_sparse or weight.untyped_storage().nbytes() != weight.nbytes:
        return False
    return not has_data(weight) or borrow(weight) is not None


def loan_of(weight: Tensor) -> Tensor:
    """A copy if the weight can no longer be lent, as after NumPy has come to view it."""
    if isinstance(weight, Hosted):
        return lent(weight)
    loan = borrow(weight) if has_data(weight) else weight
    return weight.detach().clone() if loan is None else loan
