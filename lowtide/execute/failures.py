"""Telling the user when an error has left a step half done."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowtide.execute.codegen import Runnable
from lowtide.graph.sizes import Sizes

_NOTICE = (
    "lowtide: the step failed after its first update, so the weights, and whatever else it changes in place, are "
    "partly updated. Load a checkpoint before training on."
)


def noting_partial_updates(run: Runnable, first_write: int) -> Runnable:
    """`first_write` is the last line of `run` that belongs to its first write to an input."""

    def noting(inputs: list[Any], sizes: Sizes) -> Sequence[Any]:
        try:
            return run(inputs, sizes)
        except BaseException as error:
            inside = error.__traceback__ and error.__traceback__.tb_next
            if inside and inside.tb_lineno > first_write:
                # The type stays, since callers catch an OutOfMemoryError or a KeyboardInterrupt by it.
                message = error.args[:1] if error.args and isinstance(error.args[0], str) else ()
                error.args = ("\n".join([*message, _NOTICE]), *error.args[len(message) :])
            raise

    return noting
