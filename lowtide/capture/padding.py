"""Sees from a first batch that its length will change, so that the code is not compiled for that one length first."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lowtide.compat.dynamo import expect_to_change
from lowtide.runtime.full_masks import can_be_read

# A length that somebody chose, such as a `max_length`, is nearly always a multiple of this. The longest sample
# shows that it set the length by filling its row.
_ROUND = 64


@torch.compiler.disable
def expect_other_lengths(args: Any, kwargs: Mapping[str, Any]) -> None:
    """If a mask shows padding to the longest sample, every tensor that starts with its shape gets changing sizes."""
    given = [x for each in (*args, *kwargs.values()) for x in (each.values() if isinstance(each, Mapping) else [each])]
    tensors = [each for each in given if type(each) is Tensor]
    shapes = {each.shape for each in tensors if _is_padding(each)}
    for tensor in (each for each in tensors if each.shape[:2] in shapes):
        expect_to_change(tensor, 1)


def _is_padding(mask: Tensor) -> bool:
    if mask.ndim != 2 or mask.is_floating_point() or mask.is_complex():
        return False
    if not can_be_read(mask) or not ((values := mask.cpu().long()) == values.bool()).all():
        return False
    if (values.diff().abs().sum(1) > 1).any():  # padding is at one end
        return False
    is_full, is_round = values.all(1), mask.shape[1] % _ROUND == 0
    if len(values) == 1:
        return bool(is_full) and not is_round
    return not is_full.all() and (bool(is_full.any()) or not is_round)
