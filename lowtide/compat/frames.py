"""Which function a graph comes from, so that its later compilations can be compared with it."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from itertools import count
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch._dynamo.symbolic_convert import tls

_numbers: WeakKeyDictionary[Any, Iterator[int]] = WeakKeyDictionary()


def next_graph_site() -> tuple[CodeType, int] | None:
    """The code that Dynamo is compiling, if any, and how many graphs it has given so far: DDP cuts one in parts."""
    tracer = getattr(tls, "current_tx", None)
    return None if tracer is None else (tracer.f_code, next(_numbers.setdefault(tracer, count())))


def modules_being_called() -> list[nn.Module]:
    """The innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is nn.Module._call_impl.__code__)
    return [frame.f_locals["self"] for frame in frames]
