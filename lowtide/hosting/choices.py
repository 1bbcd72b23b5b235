"""What has been chosen to wait on the host, for each weight. The kinds are those of the option `offload`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lowtide.compat.dataless import has_data
from lowtide.hosting.tensor import Hosted

_kinds = WeakIdKeyDictionary()


def choose(weights: Iterable[Tensor], kind: str) -> None:
    for weight in weights:
        _kinds.setdefault(weight, set()).add(kind)


def forget(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        _kinds.pop(weight, None)


def is_chosen(weight: Any, kind: str) -> bool:
    return isinstance(weight, Tensor) and kind in _kinds.get(weight, ())


def is_on_host(tensor: Any) -> bool:
    """A tensor without data cannot move, so there the choice stands for the move."""
    return isinstance(tensor, Hosted) or (bool(_kinds) and is_chosen(tensor, "weights") and not has_data(tensor))


def has_any() -> bool:
    return bool(_kinds)


def keeps_gradient(weight: Tensor) -> bool:
    """Whether its gradient stays on the device."""
    return not is_chosen(weight, "gradients")
