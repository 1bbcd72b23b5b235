"""Running compiled code in another way for a while, whatever its own options are and however deep it is called."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lowtide.options import Options

_changes: list[Callable[[Options], Options]] = []
_eager: list[bool] = []


@contextmanager
def running_eagerly() -> Iterator[None]:
    """Run the user's code as it was before `apply_passes` or `torch.compile`."""
    _eager.append(True)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _eager.pop()


def is_running_eagerly() -> bool:
    """For front ends that do more than hand the code to Dynamo, which stands aside by itself."""
    return bool(_eager)


@contextmanager
def changed_options(change: Callable[[Options], Options]) -> Iterator[None]:
    """Compile with `change(options)`. All that Dynamo has compiled in the process is forgotten, before and after."""
    torch.compiler.reset()
    _changes.append(change)
    try:
        yield
    finally:
        _changes.pop()
        torch.compiler.reset()


def in_effect(options: Options) -> Options:
    return _changes[-1](options) if _changes else options
