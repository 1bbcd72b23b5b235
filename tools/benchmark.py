#!/usr/bin/env python3
"""Measure golden cases under lowtide and its peers, each pair in a process of its own.

The peak is the allocator's, above the weights, state and inputs. Warm-up is the first two steps, from a
compilation cache that holds only Inductor's checks of the compiler. Times are taken in rounds, which alternate
between the systems so that a busy machine slows them all alike.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import shutil
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lowtide
from golden.case import Case
from golden.cases import CASES
from golden.stepping import Stepper
from lowtide.measure.meter import MIB, median_seconds, seconds, working_bytes

SYSTEMS: dict[str, Callable[[Any, Case], Any]] = {
    "eager": lambda target, case: target,
    "torch.compile": lambda target, case: torch.compile(target),
    "auto_chunker": lambda target, case: torch.compile(target, options={"auto_chunker.enable": True}),
    "lowtide": lambda target, case: lowtide.apply_passes(target, **case.options),
    "lowtide_aten": lambda target, case: lowtide.apply_passes(target, **case.options | {"executor": "aten"}),
}

_ROUND_SECONDS = 0.3
_steps: list[Stepper] = []  # the one step of a worker process


def prime(cache: str, device: str) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    torch.compile(lambda x: x.sin() + 1)(torch.ones(99, device=device))


def warm_up(name: str, system: str, device: str, scale: int, cache: str) -> dict[str, Any]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    case = CASES[name]
    try:
        step = Stepper(case.build(device, scale), lambda target: SYSTEMS[system](target, case))
        taken = seconds(step, device) + seconds(step, device)
        _steps.append(step)
        return {"peak MiB": working_bytes(step, device) / MIB, "warm-up s": taken}
    except Exception as error:  # compilers' exceptions often cannot be pickled, so they leave the process as text
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0][:100]}


def one_round(device: str) -> float:
    (step,) = _steps
    return median_seconds(step, device, runs=math.ceil(_ROUND_SECONDS / seconds(step, device)))


def worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(name: str, args: argparse.Namespace, primed: str) -> list[dict[str, Any]]:
    with ExitStack() as stack:
        rows, times = {}, {}
        for system in args.systems:
            cache = shutil.copytree(primed, stack.enter_context(TemporaryDirectory()), dirs_exist_ok=True)
            pool = stack.enter_context(worker())
            rows[pool] = {name: system} | pool.submit(warm_up, name, system, args.device, args.scale, cache).result()
            times |= {} if "error" in rows[pool] else {pool: []}
        for _ in range(args.runs):
            for pool, taken in times.items():
                taken.append(pool.submit(one_round, args.device).result())
        for pool, taken in times.items():
            rows[pool]["step ms"] = 1e3 * statistics.median(taken)
        return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--scale", type=int, default=1, help="multiply each case's batch by this")
    parser.add_argument("--runs", type=int, default=7, help="rounds of timing, of which the median is shown")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"no case is named {', '.join(unknown)}; the cases are {', '.join(CASES)}")
    if min(args.scale, args.runs) < 1:
        parser.error("--scale and --runs must be at least 1")

    hardware = torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {hardware}, scale {args.scale}\n")
    failed = False
    with TemporaryDirectory() as primed:
        with worker() as pool:
            pool.submit(prime, primed, args.device).result()
        for name in args.cases or CASES:
            rows = measure(name, args, primed)
            failed |= any("error" in row and row[name].startswith("lowtide") for row in rows)
            print(tabulate(rows, headers="keys", floatfmt=".2f"), end="\n\n", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
