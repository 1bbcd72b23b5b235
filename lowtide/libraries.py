"""Loads what a library needs of lowtide, once the program has imported that library."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from lowtide.compat.threads import process_lock
from lowtide.errors import survive

# For each file of `lowtide.integrations`, the module that it is about.
INTEGRATIONS = {
    "bitsandbytes": "bitsandbytes",
    "flash_attn": "flash_attn.flash_attn_interface",
    "liger": "liger_kernel.ops",
    "tensorly": "tensorly.plugins",
    "transformers": "transformers",
    "trl": "trl.trainer.utils",
}
# Each gives a context for one call of a compiled module.
around_calls: list[Callable[[nn.Module], AbstractContextManager[Any]]] = []
_waiting = dict(INTEGRATIONS)


def load_integrations(*, strict: bool) -> None:
    """Call it before every compiled call, since a trainer may be imported after `apply_passes`."""
    if sys.modules.keys().isdisjoint(_waiting.values()):
        return
    with process_lock:
        for name in [name for name, library in _waiting.items() if library in sys.modules]:
            del _waiting[name]
            try:
                importlib.import_module(f"lowtide.integrations.{name}")
            except Exception as error:  # another release of the library may have other names
                survive(error, f"adapting to {name}", "Its code is treated like any other", strict=strict)


@contextmanager
def adapted(module: nn.Module, *, strict: bool) -> Iterator[None]:
    load_integrations(strict=strict)
    with ExitStack() as stack:
        for around in around_calls:
            stack.enter_context(around(module))
        yield
