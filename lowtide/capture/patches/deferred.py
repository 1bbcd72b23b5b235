"""Calls that are not traced, and run as plain Python just after the graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import TupleVariable

from lowtide.capture.patches.intercept import Arguments, Reach, held, intercepts, notes


@dataclass
class _Calls:
    pending: list[TupleVariable] = field(default_factory=list)


class _Trigger:
    """Assigning to `calls` runs those calls.

    Dynamo replays a frame's assignments after the graph, once it has loaded every value that the frame returns or
    stores, so the calls cannot change those values. This assignment is traced last, which makes it the first to be
    replayed.
    """

    @torch.compiler.disable
    def _make(self, calls: tuple[tuple[Any, ...], ...]) -> None:
        for function, *arguments in calls:
            function(*arguments)

    calls = property(fset=_make)


_TRIGGER = _Trigger()


def defer(tx: Any, function: Callable[..., object], arguments: Arguments) -> None:
    notes(tx.output, _Calls).pending.append(TupleVariable([held(tx, function), *arguments]))


def count_deferred(output: Any) -> int:
    return len(notes(output, _Calls).pending)


@intercepts(OutputGraph, "compile_subgraph", Reach.BACKWARD)
def _with_deferred_calls(finish: Any, output: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    if pending := notes(output, _Calls).pending:
        output.side_effects.store_attr(held(tx, _TRIGGER).realize(), "calls", TupleVariable(list(pending)))
    return finish(output, tx, *args, **kwargs)
