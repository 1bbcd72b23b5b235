#!/usr/bin/env python3
"""Try lowtide on this machine's card: the brief CUDA tests, and then the benchmark at full size.

Each part runs in a process of its own and prints as it goes. One that fails or runs out of time does not stop the rest.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parent.parent


class Part(NamedTuple):
    """One command to run. The time that is left is divided among the remaining parts in proportion to `share`."""

    name: str
    arguments: Sequence[str]
    share: float


def benchmark(case: str, systems: str, share: float) -> Part:
    return Part(case, ["tools/benchmark.py", case, "--runs", "3", "--together", "--systems", *systems.split()], share)


PARTS = [
    Part("tests", ["-m", "pytest", "tests/gpu", "-m", "brief", "--numprocesses", "4", "-v", "--tb=short"], 3),
    benchmark("head_8b", "eager torch.compile liger lowtide", 1.5),
    benchmark("llama_1b_step", "eager torch.compile liger lowtide", 6),
    Part("streamed", ["tools/benchmark_jobs.py", "--jobs", "full_1b", "--systems", "3GiB"], 4),
    benchmark("distillation_1b", "eager torch.compile lowtide", 1),
    benchmark("contrastive_32k", "eager torch.compile lowtide", 1),
]


def run_all(parts: Sequence[Part], seconds: float) -> dict[str, str]:
    """How each part ended."""
    deadline, outcomes = time.monotonic() + seconds, {}
    for index, part in enumerate(parts):
        allowed = (deadline - time.monotonic()) * part.share / sum(each.share for each in parts[index:])
        print(f"\n== {part.name}, for at most {allowed:.0f} s", flush=True)
        outcomes[part.name] = _run(part, allowed)
    return outcomes


def _run(part: Part, seconds: float) -> str:
    # In a session of its own, so that its workers can be stopped with it and give the card's memory back.
    process = subprocess.Popen([sys.executable, "-u", *part.arguments], cwd=ROOT, start_new_session=True)
    try:
        return "failed" if process.wait(seconds) else "ok"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5, help="the time for all parts together")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU here. `make test-dry-gpu` runs the CUDA tests without one.")
    outcomes = run_all(PARTS, 60 * args.minutes)
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(set(outcomes.values()) != {"ok"})


if __name__ == "__main__":
    main()
