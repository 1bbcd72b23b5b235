"""Measure real trainers on deep models: as they are, with their own lean setting, and with lowtide's one line."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import lowtide
from golden.trainers import JOBS, REPLACED
from lowtide.measure.meter import MIB, median_seconds, working_bytes


def row(name: str, depth: int, options: dict[str, object]) -> str:
    systems = [
        (lambda model: model, False),
        (lambda model: model, True),
        (partial(lowtide.apply_passes, quiet=True, **options), name not in REPLACED),
    ]
    cells = []
    for line, lean in systems:
        torch.compiler.reset()
        start = time.perf_counter()
        _, step = JOBS[name](line, lean, depth)
        first_steps = time.perf_counter() - start
        cells.append(f"{working_bytes(step) / MIB:.1f} ({1000 * median_seconds(step, runs=3):.0f} ms)")
    return f"| {name} | {' | '.join(cells)} | {first_steps:.0f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="job", help=f"of {', '.join(JOBS)}; all by default")
    parser.add_argument("--depth", type=int, default=12)
    parser.add_argument("--budget", default="min", help='"default" for none')
    parser.add_argument("--executor", default="inductor")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"unknown jobs: {', '.join(sorted(unknown))}")
    options = {"budget": None if args.budget == "default" else args.budget, "executor": args.executor}
    print("| job | as it is | its own switch | lowtide | lowtide's first three steps |")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        for name in args.jobs or JOBS:
            print(row(name, args.depth, options), flush=True)


if __name__ == "__main__":
    main()
