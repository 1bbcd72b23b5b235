"""`torch.compile(backend="lowtide")`, with the settings and the fallbacks of `apply_passes`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

from torch import fx

from lowtide.capture.backend import Backend
from lowtide.capture.dynamo import supervised
from lowtide.capture.patches.entry_point import wrap_compiled_functions
from lowtide.options import Options


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    return Backend(_parse(options, mode))(module, inputs)


def _parse(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    if mode not in (None, "default"):
        raise ValueError(f"the lowtide backend has no mode {mode!r}; it takes options, such as {{'budget': 'min'}}")
    return Options.parse(options)


def _supervise(function: Callable[..., Any], compiled: Callable[..., Any], *, whole: bool, **given: Any) -> Any:
    return wraps(compiled)(supervised(function, compiled, _parse(**given), whole=whole))


backend.__module__ = Backend.__module__  # a pickle then asks for it as the entry point does
wrap_compiled_functions(backend, _supervise)
