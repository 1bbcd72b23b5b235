"""Living with a torch that is newer than any tested one, where a private name that lowtide uses may be gone."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from lowtide.errors import LowtideError, survive, warn_once
from lowtide.options import Options

NEWEST_TESTED = (2, 14)
_NOTHING: Any = object()


def is_untested() -> bool:
    major, minor = str(torch.__version__).split(".")[:2]
    return (int(major), int(minor)) > NEWEST_TESTED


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


def failure_of_a_small_step(compile_function: Callable[[Any, Options], Any]) -> Exception | None:
    """Some private names are first used while a step runs, when it is too late to run it unrewritten."""

    def loss(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = hidden @ weight.T
        return F.cross_entropy(logits, target), logits

    try:
        with torch.device("cpu"), torch.inference_mode(False), torch.enable_grad():
            weight = torch.ones(4096, 8, requires_grad=True)
            compiled = compile_function(loss, Options(executor="aten", shard_size=24, strict=True))
            for _ in range(2):  # the second adds to a gradient
                value, logits = compiled(torch.ones(64, 8), weight, torch.arange(64))
                value.backward()
            logits.sum()
    except Exception as error:
        return error
    return None
