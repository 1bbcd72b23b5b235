"""The ops that move a tensor between its device and its *home* on the host, and the rules for using them.

    going = start_out(home, x)              coming = start_in(home, device)
    ...                                     ...
    home = wait_out(going, x)               x = wait_in(coming, home)

A transfer is *under way* from its start to its wait. The wait names both of its ends, so a pass that respects reads and
writes keeps them alive and unchanged until then, without knowing about transfers.

Only the device waits, unless the wait has the keyword `on_host`. A home may be a `Hosted` tensor, and with the keyword
`hosted`, `wait_out` gives one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from lowtide.compat.schemas import Traits
from lowtide.graph.cached import remembered
from lowtide.graph.intrinsics import CUT, Loop
from lowtide.graph.ir import Graph, Intrinsic, Op, Value
from lowtide.graph.layers.ports import Port


@dataclass(frozen=True, eq=False)
class Transfer(Intrinsic):
    """One end of a transfer. `name` is its function in `execute/host.py`."""

    name: str
    traits: Traits = Intrinsic.traits

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class OnHost(Intrinsic):
    """Makes a tensor on the host, and takes none of the device. `name` is its function in `execute/host.py`."""

    name: str

    def __str__(self) -> str:
        return self.name


_WRITES_FIRST = Traits(aliases_first=True, written=((0, "self"),))

START_OUT, WAIT_OUT = Transfer("start_out", _WRITES_FIRST), Transfer("wait_out", _WRITES_FIRST)
START_IN, WAIT_IN = Transfer("start_in"), Transfer("wait_in", _WRITES_FIRST)
# An empty home for its operand. With the keyword `lasts` it goes to the caller, and else it serves one step.
NEW_HOME = OnHost("new_home")
# A clone of a hosted tensor.
LEND = OnHost("lend")

_WAIT_FOR = {START_OUT: WAIT_OUT, START_IN: WAIT_IN}


def is_start(op: Op) -> bool:
    return op.target is START_OUT or op.target is START_IN


def is_wait(op: Op) -> bool:
    return op.target is WAIT_OUT or op.target is WAIT_IN


def source_of(transfer: Op) -> Value:
    return transfer.args[0 if transfer.target is START_IN else 1]


def home_of(transfer: Op) -> Value:
    return transfer.args[1 if transfer.target is WAIT_IN else 0]


def device_of(transfer: Op) -> torch.device:
    return (source_of(transfer) if transfer.target in (START_OUT, WAIT_OUT) else transfer.result).device


@remembered
def starts_in(graph: Graph) -> list[Op]:
    return list(filter(is_start, graph.ops))


def waits_for(graph: Graph, ops: Iterable[Op]) -> list[Op]:
    """The waits for the transfers that start among `ops`."""
    return [user for op in ops if is_start(op) for user in graph.users[op.result] if is_wait(user)]


def overwritten_by(op: Op) -> list[Value]:
    """What it writes in place, and what a loop puts its results over."""
    results = op.target.results if isinstance(op.target, Loop) else ()
    return [*op.writes, *(op.args[result.over] for result in results if result.over is not None)]


def touches_data(op: Op) -> bool:
    """False for the ops that only name a tensor, or hand it on."""
    return not (op.is_view or op.target is CUT or isinstance(op.target, (Port, OnHost)))


def waits_too_weak(graph: Graph) -> Iterator[tuple[Op, Op]]:
    """Each wait of the device alone, with a later op on the host that could overtake its transfer."""
    waits: dict[Value, list[Op]] = {}
    for op in graph.ops:
        if is_wait(op):
            earlier = waits.setdefault(graph.root(home_of(op)), [])
            if op.kwargs.get("on_host"):
                earlier.clear()
            else:
                earlier.append(op)
        elif waits and touches_data(op) and not is_start(op):
            written = set(map(graph.root, overwritten_by(op)))
            for home in map(graph.root, op.operands):
                yield from ((wait, op) for wait in waits.get(home, ()) if wait.target is WAIT_OUT or home in written)


def transfer_faults(graph: Graph) -> Iterator[str]:
    """Each start has one wait. In between, nothing touches the target, and nothing changes or frees the source."""
    if not any(isinstance(op.target, Transfer) for op in graph.ops):
        return
    under_way: dict[Value, Op] = {}  # the starts, by their results
    for op in graph.ops:
        if is_wait(op):
            start = under_way.pop(op.args[0], None)
            if start is None or _WAIT_FOR[start.target] is not op.target:
                yield f"{op!r} waits for a transfer that is not under way"
            elif graph.root(source_of(op)) is not graph.root(source_of(start)):
                yield f"{op!r} does not hold {source_of(start)}, which may be freed while it is transferred"
        for start in under_way.values():
            yield from _disturbances(graph, op, start)
        if is_start(op):
            under_way[op.result] = op
    yield from (f"nothing waits for {start!r}" for start in under_way.values())
    yield from (f"{op!r} runs on the host, which does not wait in {wait!r}" for wait, op in waits_too_weak(graph))


def _disturbances(graph: Graph, op: Op, start: Op) -> Iterator[str]:
    if op.target is CUT:
        yield f"forward ends while {start!r} is under way"
    if graph.root(start.result) in map(graph.root, op.operands) and not op.is_view:
        yield f"{op!r} touches the target of {start!r}, which is under way"
    if graph.root(source_of(start)) in map(graph.root, overwritten_by(op)):
        yield f"{op!r} overwrites the source of {start!r}, which is under way"
