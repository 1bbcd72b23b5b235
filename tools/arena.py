#!/usr/bin/env python3
"""Measure `arena=True` on golden cases.

By default, print how tightly each case's arena is packed. With --reserved, on a GPU,
compare the memory that the allocator reserves with and without an arena and `expandable_segments`.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lowtide
from golden.cases import CASES
from golden.stepping import Stepper
from lowtide.measure.meter import MIB, median_seconds
from lowtide.search.placing import PlacedPlan


def stepper(name: str, device: str, scale: int, **options: Any) -> Stepper:
    torch.compiler.reset()
    case = CASES[name]
    return Stepper(case.build(device, scale), lambda target: lowtide.apply_passes(target, **case.options | options))


def packing(name: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    step = stepper(name, args.device, args.scale, arena=True, executor=args.executor)
    report = lowtide.explain(step.target, *step.work.args, **step.work.kwargs)
    layouts = [plan.at(plan.sizes).layout for plan in report.plans if isinstance(plan, PlacedPlan)]
    size, live = sum(each.size for each in layouts), sum(each.largest_live_sum for each in layouts)
    added = -sum(rewrite.saved for rewrite in report.rewrites if rewrite.rule == "arena")
    row = {"case": name, "buffers": sum(each.buffers for each in layouts), "arena MiB": size / MIB}
    return [
        row | {"ratio": size / live if live else None, "peak ratio": report.peak_after / (report.peak_after - added)}
    ]


def reserved(name: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    rows = []
    for arena, expandable in ((False, False), (False, True), (True, False), (True, True)):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{expandable}"  # read once, by a new process
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(reserved_here, name, args, arena).result()
        rows.append({"case": name, "arena": arena, "expandable_segments": expandable} | figures)
    return rows


def reserved_here(name: str, args: argparse.Namespace, arena: bool) -> dict[str, float]:
    step = stepper(name, "cuda", args.scale, arena=arena, executor=args.executor)
    step()
    step()
    torch.cuda.empty_cache()  # of what compiling left
    torch.cuda.reset_peak_memory_stats()
    time = median_seconds(step, "cuda")
    allocated, taken = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return {"allocated MiB": allocated / MIB, "reserved MiB": taken / MIB, "step ms": 1e3 * time}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--reserved", action="store_true")
    parser.add_argument("--executor", choices=["aten", "inductor"], default="inductor")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--scale", type=int, default=1, help="multiply each case's batch by this")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"no case is named {', '.join(unknown)}; the cases are {', '.join(CASES)}")
    if args.reserved and args.device != "cuda":
        parser.error("--reserved needs a CUDA device")
    rows = [row for name in args.cases or CASES for row in (reserved if args.reserved else packing)(name, args)]
    print(tabulate(rows, headers="keys", floatfmt=".3f"))


if __name__ == "__main__":
    main()
