#!/usr/bin/env python3
"""Train the jobs of golden/jobs.py with lowtide, and with checkpointing and Liger. It needs a GPU or the stand-in."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tabulate import tabulate
from transformers import masking_utils

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lowtide
from golden.jobs import JOBS, LARGE_JOBS, RECORD, recorded_peaks
from lowtide.hosting import homes
from lowtide.measure.meter import median_seconds
from tools.dry_gpu import clock, state

FLAGS = {"gradient_checkpointing": True, "use_liger_kernel": True}
SYSTEMS = ["flags", "default", "min"]


def measure(name: str, system: str) -> tuple[int, int, float]:
    """The peak, the bytes on the host, and the seconds of a step. On the stand-in those are its clock's estimate."""
    job = (JOBS | LARGE_JOBS)[name]
    model = job.model(on_host=system not in SYSTEMS)
    if system != "flags":
        lowtide.apply_passes(model, budget=None if system == "default" else system, quiet=True)
    elif state.is_active():
        # Eager transformers reads the answers to these from the device, and the stand-in computes none.
        masking_utils.find_packed_sequence_indices = lambda _: None
        masking_utils.fast_all = lambda _: not job.padding
    peak, step = job.train(model, **(FLAGS if system == "flags" else {}))
    seconds = clock.estimate(step).seconds if state.is_active() else median_seconds(step, "cuda", runs=3)
    return peak, sum(homes.taken.values()), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS | LARGE_JOBS, default=list(JOBS))
    parser.add_argument(
        "--systems", nargs="+", default=SYSTEMS, help="flags (with liger-kernel), default, min or a size"
    )
    parser.add_argument("--record", action="store_true", help=f"write lowtide's peaks to {RECORD.name}")
    args = parser.parse_args()
    rows = []
    for name, system in ((name, system) for name in args.jobs for system in args.systems):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak, host, seconds = process.submit(measure, name, system).result()
        rows.append((name, system, peak / 2**30, host / 2**30, seconds))
        print(f"{name}, {system}: {peak / 2**30:.2f} GiB, {host / 2**30:.1f} on the host, {seconds:.3f} s", flush=True)
        if args.record and system in SYSTEMS[1:]:
            peaks = recorded_peaks() | {f"{name}:{system}": peak}
            RECORD.write_text(json.dumps(peaks, indent=2, sort_keys=True) + "\n")
    time = "estimated step s" if state.is_active() else "step s"
    print(tabulate(rows, ["job", "system", "peak GiB", "host GiB", time], floatfmt=("", "", ".2f", ".1f", ".3f")))


if __name__ == "__main__":
    main()
