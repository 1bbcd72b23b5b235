"""Programs by seed: the same seed always gives the same program."""

from __future__ import annotations

import random
from contextlib import suppress
from dataclasses import replace

import torch

from tools.fuzz.check import InvalidProgramError, Outcome, check
from tools.fuzz.generate import generate
from tools.fuzz.program import Program


def run_seed(seed: int, executor: str = "aten", brief: bool = False) -> tuple[Program, Outcome]:
    """Check the first program from `seed` that eager accepts. A `brief` one is called once, on two batches at most."""
    rng = random.Random(seed)
    while True:
        torch.manual_seed(seed)
        with suppress(InvalidProgramError):
            program = generate(rng, executor)
            program = replace(program, rows=(program.rows[0][:2],)) if brief else program
            return program, check(program)
