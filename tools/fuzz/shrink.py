"""Making a failing program smaller, one step at a time, for as long as it fails in the same way."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from tools.fuzz.check import InvalidProgramError, Outcome, check
from tools.fuzz.network import FORWARD, Network
from tools.fuzz.program import WHOLE_STEP, Line, Program

P = TypeVar("P", Program, Network)


def shrink(program: P, outcome: Outcome, *, attempts: int = 150) -> tuple[P, Outcome]:
    tried, simpler = {program.source()}, _simpler_networks if isinstance(program, Network) else _simpler
    candidates = simpler(program)
    while attempts and (candidate := next(candidates, None)):
        if candidate.source() in tried:
            continue
        tried.add(candidate.source())
        with suppress(InvalidProgramError):
            result = check(candidate)
            attempts -= 1
            if result.fault == outcome.fault:
                program, outcome, candidates = candidate, result, simpler(candidate)
    return program, outcome


def _simpler_networks(network: Network) -> Iterator[Network]:
    yield replace(network, batches=network.batches[:1])
    yield replace(network, options={"executor": "aten"})
    yield replace(network, body=())
    yield replace(network, statements=(FORWARD,))
    for part in ("body", "tail", "statements"):
        items = getattr(network, part)
        for at in reversed(range(len(items))):
            if items[at] != FORWARD:
                yield replace(network, **{part: items[:at] + items[at + 1 :]})
    yield replace(network, head=None)
    yield replace(network, data="like(torch.randn(S))")
    yield replace(network, target="module")
    yield replace(network, dtype="float64")


def _simpler(program: Program) -> Iterator[Program]:
    """The boldest steps first."""
    yield _pruned(program)
    yield from (
        replace(program, calls=calls) for calls in (program.calls[:1], program.calls[:-1], program.calls[1:]) if calls
    )
    yield replace(_with_rows(program, lambda rows: rows[:1]), total="first")
    yield replace(program, step="outside", dtype="float64", options=program.options | {"executor": "aten"})
    yield replace(program, step="outside" if program.compiles_model else "backward")
    yield replace(program, dtype="float64")
    yield replace(program, options=program.options | {"executor": "aten"})
    yield _pruned(replace(program, outputs=()))
    for statement in program.statements if program.step == WHOLE_STEP else ():
        yield replace(program, statements=tuple(other for other in program.statements if other != statement))
    for term in program.terms:
        yield _pruned(replace(program, terms=(term,)))
    for line in program.body:
        if line.name:
            yield _pruned(replace(program, terms=(f"{line.name}.sin().sum()",)))
    for line in reversed(program.body):
        without = replace(program, body=tuple(other for other in program.body if other is not line))
        if line.name is None:
            yield _pruned(without)
        else:
            yield from (_pruned(_renamed(without, line.name, operand)) for operand in line.reads)
    if len(program.calls[0].rows) > 1:
        yield replace(program, total="sum")
        yield _with_rows(program, lambda rows: rows[:-1])
    yield _with_rows(program, lambda rows: tuple(max(size // 2, 1) for size in rows))
    for name, size in program.sizes.items():
        yield replace(program, sizes=program.sizes | {name: min(size, max(size // 2, 2))})


def _with_rows(program: Program, change: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Program:
    return replace(program, calls=tuple(replace(call, rows=change(call.rows)) for call in program.calls))


def _renamed(program: Program, old: str, new: str) -> Program:
    def rename(code: str) -> str:
        return re.sub(rf"\b{old}\b", new, code)

    return replace(
        program,
        body=tuple(Line(line.name, rename(line.code)) for line in program.body),
        terms=tuple(map(rename, program.terms)),
        outputs=tuple(map(rename, program.outputs)),
    )


def _pruned(program: Program) -> Program:
    """Without the values, data and weights that nothing reads."""
    needed = set(Line(None, " ".join((*program.terms, *program.outputs))).reads)
    body = []
    for line in reversed(program.body):
        if line.name is None or line.name in needed:
            body.append(line)
            needed.update(line.reads)
    return replace(
        program,
        weights=tuple(line for line in program.weights if line.name in needed),
        data=tuple(line for line in program.data if line.name in needed),
        body=tuple(reversed(body)),
    )
