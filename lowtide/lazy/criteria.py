"""A compiled criterion that is given lazy tensors joins their record, and so do the wide tensors that it makes.

Compiling it by itself would gain nothing: its graph would break at each use of a lazy tensor, and hand over its
smoothed targets whole. So it runs as written, in sight of the recorder, and is compiled as a part of the record.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lowtide.compat.dispatch import tree_leaves
from lowtide.compat.dynamo import leave_frame_alone
from lowtide.compat.subclass import has_own_functions, without_function_mode
from lowtide.lazy.memory import Record, records_of
from lowtide.lazy.programs import RECORDED
from lowtide.lazy.recorder import memory_of
from lowtide.lazy.tensor import as_users_call
from lowtide.lazy.unseen import Followed, following
from lowtide.options import Options


class Criterion:
    """A function counts as one until it has used a matrix of weights, or has needed a lazy argument whole."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._function = function
        self._is_one = options.allows(RECORDED)

    @torch.compiler.disable
    def records_in(self, args: Any, kwargs: Any) -> list[Record]:
        """The records to follow in a call with these arguments. If there are none, it is compiled as usual."""
        memories = filter(None, map(memory_of, tree_leaves((args, kwargs)))) if self._is_one else ()
        records = [record for record in records_of(memories) if record.site.rule == RECORDED]
        owner = getattr(self._function, "__self__", self._function)
        if records and isinstance(owner, nn.Module) and any(map(_is_weight_matrix, owner.parameters())):
            self._is_one = False
        return records if self._is_one else []

    @torch.compiler.disable
    def follow(self, records: Sequence[Record], args: Any, kwargs: Any) -> Any:
        given = list(filter(memory_of, tree_leaves((args, kwargs))))
        with not_following(), following(Followed(records, sys._getframe())), _InSight() as mode:
            result = self._function(*args, **kwargs)
        self._is_one = not mode.has_met_weights and all(map(memory_of, given))
        return result


@contextmanager
def not_following() -> Iterator[None]:
    """For compiled code that a criterion calls."""
    with without_function_mode(_InSight), following(None):
        yield


class _InSight(TorchFunctionMode):
    """Treats every call as one that has a lazy tensor."""

    has_met_weights = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        return self._call(func, types, args, kwargs or {})

    @torch.compiler.disable
    def _call(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        self.has_met_weights |= any(map(_is_weight_matrix, tree_leaves((args, kwargs))))
        if self.has_met_weights:
            with following(None):
                return func(*args, **kwargs)
        return func(*args, **kwargs) if any(map(has_own_functions, types)) else as_users_call(func, args, kwargs)


def _is_weight_matrix(leaf: Any) -> bool:
    return isinstance(leaf, nn.Parameter) and (nn.parameter.is_lazy(leaf) or leaf.ndim > 1)


leave_frame_alone(_InSight.__torch_function__)
