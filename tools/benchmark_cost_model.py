#!/usr/bin/env python3
"""Compare the cost model's time for a step with the real clock. It fails if the median error is above 25%.

The model has the constants that a compilation would use, so run `lowtide calibrate` first, or pass --calibrate.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lowtide
from golden.cases import CASES
from golden.full_size import FULL_SIZE
from golden.stepping import Stepper
from golden.timing import TIMING
from lowtide.measure.calibrate import Stopwatch, calibrate, fastest
from lowtide.measure.meter import Step, seconds
from lowtide.target.calibration import SETTING, entry_name, save
from lowtide.target.devices import target_of

KNOWN = CASES | TIMING | FULL_SIZE
USUAL = [*TIMING, "lm_head", "contrastive", "step_with_adamw"]
EXECUTORS = ["aten", "inductor"]
MOST_ERROR = 0.25


def cpu_seconds(step: Step) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def compare(name: str, executor: str, device: str, stopwatch: Stopwatch) -> tuple[float, float]:
    """The predicted seconds, and the measured ones."""
    torch.compiler.reset()
    case = KNOWN[name]
    step = Stepper(case.build(device), partial(lowtide.apply_passes, **case.options, executor=executor, quiet=True))
    step(), step()
    report = lowtide.explain(step.target, *step.work.args, **step.work.kwargs)
    return sum(plan.estimate.seconds for plan in report.plans), stopwatch(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"golden cases or full-size steps (default: {' '.join(USUAL)})")
    parser.add_argument("--executors", nargs="+", choices=EXECUTORS, default=EXECUTORS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--calibrate", action="store_true", help="measure the constants first, for this run only")
    parser.add_argument("--cpu-time", action="store_true", help="use one thread and its CPU time, on a busy machine")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in KNOWN]:
        parser.error(f"no case is named {', '.join(unknown)}; the cases are {', '.join(KNOWN)}")
    if args.cpu_time and args.device != "cpu":
        parser.error("--cpu-time does not see a GPU's time")
    if args.cpu_time:
        torch.set_num_threads(1)
    stopwatch = partial(fastest, timed=cpu_seconds if args.cpu_time else partial(seconds, device=args.device))
    device = torch.device(args.device)
    machine, rows = entry_name(target_of(device).gpu), []
    print(f"torch {torch.__version__}, {machine}")
    with TemporaryDirectory() as folder:
        if args.calibrate:
            os.environ[SETTING] = str(file := Path(folder, "machines.json"))
            save(file, machine, calibrate(device, stopwatch))
            print(file.read_text())
        for name in args.cases or USUAL:
            for executor in args.executors:
                predicted, measured = compare(name, executor, args.device, stopwatch)
                rows.append((name, executor, 1e3 * predicted, 1e3 * measured, predicted / measured - 1))
                print(f"{name} with {executor}: {1e3 * measured:.1f} ms, {rows[-1][-1]:+.0%}", flush=True)
    headers = "case", "executor", "predicted ms", "measured ms", "error"
    print(tabulate(rows, headers, floatfmt=("", "", ".1f", ".1f", "+.0%")))
    errors = [abs(row[-1]) for row in rows]
    print(f"\nmedian error {statistics.median(errors):.0%}, worst {max(errors):.0%}")
    sys.exit(statistics.median(errors) > MOST_ERROR)


if __name__ == "__main__":
    main()
