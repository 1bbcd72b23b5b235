"""Programs by seed: the same seed always gives the same program."""

from __future__ import annotations

import random
from contextlib import suppress

import torch

from tools.fuzz.check import InvalidProgramError, Outcome, check
from tools.fuzz.generate import generate
from tools.fuzz.program import Program


def run_seed(seed: int, executor: str = "aten") -> tuple[Program, Outcome]:
    """Check the first program from `seed` that eager accepts."""
    rng = random.Random(seed)
    while True:
        torch.manual_seed(seed)
        with suppress(InvalidProgramError):
            program = generate(rng, executor)
            return program, check(program)
