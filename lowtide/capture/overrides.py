"""Temporary overrides of how a thread's compiled code runs. They apply at any call depth, whatever the options."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from lowtide.compat.threads import PerThread, forced_eager
from lowtide.options import Options
from lowtide.patching import install_patches

_change: PerThread[Callable[[Options], Options]] = PerThread()


def running_eagerly() -> AbstractContextManager[None]:
    """Run the user's code as it was before `apply_passes` or `torch.compile`."""
    install_patches()
    return forced_eager.set_to(True)


def is_running_eagerly() -> bool:
    """Whether `running_eagerly` is active. Dynamo obeys it by itself, but front ends that do more must ask."""
    return bool(forced_eager.get())


@contextmanager
def changed_options(change: Callable[[Options], Options]) -> Iterator[None]:
    """Compile with `change(options)`. All that Dynamo has compiled in the process is forgotten, before and after."""
    torch.compiler.reset()
    try:
        with _change.set_to(change):
            yield
    finally:
        torch.compiler.reset()


def in_effect(options: Options) -> Options:
    change = _change.get()
    return change(options) if change else options
