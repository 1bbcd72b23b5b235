"""Wide tensors that are made out of a record's sight, and the code that could be given to `apply_passes` for them."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

import torch
from torch import Tensor

from lowtide.lazy.memory import Record
from lowtide.lazy.programs import DEFERRED
from lowtide.lazy.rules import is_small
from lowtide.lazy.sources import without_repeats
from lowtide.origins import Line, is_the_users
from lowtide.remarks import Refusal, note_refusal
from lowtide.units import size_text

APPLY_THERE_TOO = "give apply_passes the module or function that makes it too"


@dataclass(frozen=True)
class Followed:
    """Code that `caller` runs in sight, such as a criterion. The wide tensors that it makes are to meet `records`."""

    records: Sequence[Record]
    caller: FrameType


followed: ContextVar[Followed | None] = ContextVar("followed", default=None)


@contextmanager
def following(code: Followed | None) -> Iterator[None]:
    token = followed.set(code)
    try:
        yield
    finally:
        followed.reset(token)


def wide_among(tensors: Sequence[Tensor], records: Sequence[Record]) -> list[Tensor]:
    dense = [x for x in tensors if x.layout is torch.strided and not x.is_nested and not is_small([x], records)]
    return [tensor for tensor in dense if not is_small([without_repeats(tensor)], records)]


def note_wide_operands(plain: Sequence[Tensor], records: Sequence[Record]) -> None:
    wide = wide_among([tensor for tensor in plain if type(tensor) is Tensor], records)
    if not wide or records[0].site.rule == DEFERRED or not (frame := _likely_maker()):
        return
    code, line = frame.f_code, Line(frame.f_code.co_filename, frame.f_lineno)
    tensor = f"{size_text(wide[0].nbytes)} are held for a tensor {list(wide[0].shape)}"
    reason = f"{tensor} that comes ready-made from {getattr(code, 'co_qualname', code.co_name)}"
    note_refusal(Refusal(records[0].site.rule, reason, str(line), APPLY_THERE_TOO))


def _likely_maker() -> FrameType | None:
    """The innermost module's `forward` that is not in sight, or else the innermost such function."""
    code = followed.get()
    stack = traceback.walk_stack(code.caller if code else sys._getframe())
    frames = [frame for frame, _ in stack if is_the_users(frame.f_code.co_filename)]
    return next((frame for frame in frames if frame.f_code.co_name == "forward"), frames[0] if frames else None)
