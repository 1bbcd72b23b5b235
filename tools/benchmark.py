#!/usr/bin/env python3
"""Measure golden cases under lowtide and its peers, each pair in a process of its own.

The peak is the allocator's, above the weights, state and inputs. Warm-up is the first two steps, from a
compilation cache that holds only Inductor's checks of the compiler. Times are taken in rounds, which alternate
between the systems so that a busy machine slows them all alike. The slowdown is over `torch.compile`.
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
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lowtide
from golden.cases import CASES
from golden.full_size import FULL_SIZE
from golden.stepping import Stepper
from golden.timing import TIMING
from lowtide.measure.meter import MIB, median_seconds, seconds, working_bytes
from tools.systems import SYSTEMS, DoesNotApply

KNOWN = CASES | TIMING | FULL_SIZE
Row = dict[str, Any]

_ROUND_SECONDS = 0.3
_steps: list[Stepper] = []  # the one step of a worker process


def prime(cache: str, device: str) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    torch.compile(lambda x: x.sin() + 1)(torch.ones(99, device=device))


def warm_up(name: str, system: str, device: str, scale: int, cache: str) -> Row:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    work = KNOWN[name].build(device, scale)
    step = Stepper(work, lambda _: SYSTEMS[system](work, KNOWN[name]))
    taken = seconds(step, device) + seconds(step, device)
    _steps.append(step)
    row = {"peak MiB": working_bytes(step, device) / MIB, "warm-up s": taken}
    if system.startswith("lowtide"):
        report = lowtide.explain(step.target, *work.args, **work.kwargs)
        row["predicted MiB"] = (report.peak_after - report.held) / MIB
        row["predicted ms"] = 1e3 * sum(moment.seconds for moment in report.after)
        row["predicted slowdown"] = report.slowdown
    return row


def one_round(device: str) -> Row:
    (step,) = _steps
    return {"step ms": 1e3 * median_seconds(step, device, runs=math.ceil(_ROUND_SECONDS / seconds(step, device)))}


def in_worker(task: Callable[..., Row], *args: Any) -> Row:
    try:
        return task(*args)
    except DoesNotApply as reason:
        return {"skipped": str(reason)}
    except Exception as error:  # compilers' exceptions often cannot be pickled, so they leave the process as text
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0][:100]}
    finally:
        torch.cuda.empty_cache()  # the other systems' processes share the card


def outcome(future: Future[Row]) -> Row:
    try:
        return future.result()
    except BrokenProcessPool:
        return {"error": "its process died"}


def worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(name: str, args: argparse.Namespace, primed: str) -> list[Row]:
    with ExitStack() as stack:
        pools = {system: stack.enter_context(worker()) for system in args.systems}

        def start(system: str) -> Future[Row]:
            cache = shutil.copytree(primed, stack.enter_context(TemporaryDirectory()), dirs_exist_ok=True)
            return pools[system].submit(in_worker, warm_up, name, system, args.device, args.scale, cache)

        # These only compile for most of their warm-up, and need far less memory than the others.
        early = {system: start(system) for system in pools if args.together and system.startswith("lowtide")}
        rows = {}
        for system in pools:
            rows[system] = {name: system} | outcome(early.get(system) or start(system))
            print(", ".join(f"{key}: {_text(value)}" for key, value in rows[system].items()), flush=True)
        times: dict[str, list[float]] = {system: [] for system in pools}
        for system in [*pools] * args.runs:
            if not rows[system].keys() & {"error", "skipped"}:
                rows[system] |= outcome(pools[system].submit(in_worker, one_round, args.device))
                times[system].append(rows[system].pop("step ms", math.nan))
    for system in (system for system in pools if times[system]):
        rows[system]["step ms"] = statistics.median(times[system])
        if peer := times.get("torch.compile"):
            rows[system]["slowdown"] = statistics.median(a / b for a, b in zip(times[system], peer, strict=False))
    return list(rows.values())


def _text(value: Any) -> str:
    return f"{value:.2f}" if isinstance(value, float) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"default: all of {', '.join(CASES)}. Also: {', '.join(TIMING | FULL_SIZE)}"
    )
    usual = [system for system in SYSTEMS if system not in ("liger", "lowtide_min")]
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=usual)
    parser.add_argument("--together", action="store_true", help="warm lowtide up beside its peers, to save time")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--scale", type=int, default=1, help="multiply each case's batch by this")
    parser.add_argument("--runs", type=int, default=7, help="rounds of timing, of which the median is shown")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in KNOWN]:
        parser.error(f"no case is named {', '.join(unknown)}; the cases are {', '.join(KNOWN)}")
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
            print("", tabulate(rows, headers="keys", floatfmt=".2f"), sep="\n", end="\n\n", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
