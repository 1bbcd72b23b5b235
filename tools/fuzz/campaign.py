"""Programs by seed: the same seed always gives the same program."""

from __future__ import annotations

import random
from contextlib import suppress
from dataclasses import replace

import torch

from tools.fuzz.check import InvalidProgramError, Outcome, check
from tools.fuzz.generate import generate
from tools.fuzz.generate_network import generate_network
from tools.fuzz.network import Network
from tools.fuzz.program import Program

_MOST_DRAFTS = 200
_IN_PARTS_FROM = 7  # a seed's last digit
_NETWORKS = range(20, 60)  # its last two


def run_seed(
    seed: int, executor: str = "aten", brief: bool = False, device: str = "cpu"
) -> tuple[Program | Network, Outcome]:
    """Check the first program from `seed` that eager accepts. A `brief` one is called once, on two batches at most."""
    rng = random.Random(seed)
    for _ in range(_MOST_DRAFTS):
        torch.manual_seed(seed)
        with suppress(InvalidProgramError):
            program = replace(_draft(rng, seed, executor, brief), device=device)
            return program, check(program)
    raise InvalidProgramError(f"eager rejects {_MOST_DRAFTS} programs in a row from seed {seed}")


def _draft(rng: random.Random, seed: int, executor: str, brief: bool) -> Program | Network:
    if seed % 100 in _NETWORKS:
        network = generate_network(rng, executor)
        return replace(network, batches=network.batches[:1]) if brief else network
    program = generate(rng, executor, in_parts=seed % 10 >= _IN_PARTS_FROM)
    first = program.calls[0]
    return replace(program, calls=(replace(first, rows=first.rows[:2]),)) if brief else program
