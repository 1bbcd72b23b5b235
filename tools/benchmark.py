#!/usr/bin/env python3
"""Measure golden cases under lowtide and its peers, each pair in a process of its own.

The peak is the allocator's, above the weights, state and inputs. Warm-up is the first two steps,
with whatever torch has in its compilation cache.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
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


def measure(name: str, system: str, device: str, scale: int, runs: int) -> dict[str, Any]:
    case = CASES[name]
    step = Stepper(case.build(device, scale), lambda target: SYSTEMS[system](target, case))
    warm_up = seconds(step, device) + seconds(step, device)
    return {
        "peak MiB": working_bytes(step, device) / MIB,
        "step ms": 1e3 * median_seconds(step, device, runs=runs),
        "warm-up s": warm_up,
    }


def measure_or_explain(*args: Any) -> dict[str, Any]:
    """Compilers' exceptions often cannot be pickled, so they leave the process as text."""
    try:
        return measure(*args)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0][:100]}


def in_own_process(*args: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_or_explain, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--scale", type=int, default=1, help="multiply each case's batch by this")
    parser.add_argument("--runs", type=int, default=7, help="timed steps, of which the median is shown")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"no case is named {', '.join(unknown)}; the cases are {', '.join(CASES)}")
    if min(args.scale, args.runs) < 1:
        parser.error("--scale and --runs must be at least 1")

    hardware = torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {hardware}, scale {args.scale}\n")
    failed = False
    for name in args.cases or CASES:
        rows = [
            {name: system} | in_own_process(name, system, args.device, args.scale, args.runs) for system in args.systems
        ]
        failed |= any("error" in row and row[name].startswith("lowtide") for row in rows)
        print(tabulate(rows, headers="keys", floatfmt=".1f"), end="\n\n", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
