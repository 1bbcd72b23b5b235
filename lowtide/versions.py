"""Living with a torch that is newer than any tested one, where a private name that lowtide uses may be gone."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch

from lowtide.errors import LowtideError, survive, warn_once
from lowtide.options import Options

NEWEST_TESTED = (2, 14)
_NOTHING: Any = object()


def torch_version() -> tuple[int, int]:
    major, minor = str(torch.__version__).split(".")[:2]
    return int(major), int(minor)


def is_untested() -> bool:
    return torch_version() > NEWEST_TESTED


def warn_if_untested() -> None:
    if is_untested():
        newest = ".".join(map(str, NEWEST_TESTED))
        advice = "Check your step with lowtide.verify."
        warn_once("version", f"torch {torch.__version__} is newer than {newest}, the newest that was tested. {advice}")


def unrewritten(error: Exception, target: Any = _NOTHING, /, **options: Any) -> Any:
    """What `apply_passes` does where `error` shows that it cannot work with this torch."""
    strict = Options.parse(options | {"disable": ()}).strict  # the passes may not have loaded, nor their names
    if target is _NOTHING:
        return partial(unrewritten, error, **options)
    survive(error, f"using torch {torch.__version__}", "The code runs unrewritten", strict=strict)
    return target


def stand_ins(names: Iterable[str], error: Exception) -> dict[str, Callable[..., Any]]:
    """For the public names, whose modules failed to import with `error`."""

    def unavailable(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise LowtideError(f"lowtide.{name} does not work with torch {torch.__version__}: {error}") from error

    return {name: partial(unavailable, name) for name in names} | {"apply_passes": partial(unrewritten, error)}
