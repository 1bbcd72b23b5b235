"""Dynamo cannot resume inside a loop. After a graph break there it gives up the function, and tells no backend."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from lowtide.compat.steps.intercept import Reach, intercepts

_found: ContextVar[dict[str, str] | None] = ContextVar("breaks_in_loops", default=None)


@contextmanager
def noting_breaks_in_loops(found: dict[str, str]) -> Iterator[None]:
    """Fills `found` with the functions given up, by the file and line of the break."""
    token = _found.set(found)
    try:
        yield
    finally:
        _found.reset(token)


@intercepts(InstructionTranslatorBase, "maybe_has_backedge", Reach.BACKWARD)
def _is_in_loop(ask: Any, tx: Any) -> bool:
    in_loop, found = ask(tx), _found.get()
    if in_loop and found is not None:
        found[f"{tx.f_code.co_filename}:{tx.lineno}"] = tx.f_code.co_name
    return in_loop
