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
from golden.jobs import JOBS, RECORD, recorded_peaks
from lowtide.measure.meter import median_seconds
from tools.dry_gpu import clock, state

FLAGS = {"gradient_checkpointing": True, "use_liger_kernel": True}
SYSTEMS = ["flags", "default", "min"]


def measure(name: str, system: str) -> tuple[int, float]:
    """The peak, and the seconds of a step. On the stand-in those are its clock's estimate."""
    job = JOBS[name]
    model = job.model()
    if system != "flags":
        lowtide.apply_passes(model, budget=None if system == "default" else system, quiet=True)
    elif state.is_active():
        # Eager transformers reads the answers to these from the device, and the stand-in computes none.
        masking_utils.find_packed_sequence_indices = lambda _: None
        masking_utils.fast_all = lambda _: not job.padding
    peak, step = job.train(model, **(FLAGS if system == "flags" else {}))
    return peak, clock.estimate(step).seconds if state.is_active() else median_seconds(step, "cuda", runs=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, help="flags needs liger-kernel")
    parser.add_argument("--record", action="store_true", help=f"write lowtide's peaks to {RECORD.name}")
    args = parser.parse_args()
    rows = []
    for name, system in ((name, system) for name in args.jobs for system in args.systems):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak, seconds = process.submit(measure, name, system).result()
        rows.append((name, system, peak / 2**30, seconds))
        print(f"{name}, {system}: {peak / 2**30:.2f} GiB, {seconds:.3f} s", flush=True)
        if args.record and system != "flags":
            peaks = recorded_peaks() | {f"{name}:{system}": peak}
            RECORD.write_text(json.dumps(peaks, indent=2, sort_keys=True) + "\n")
    time = "estimated step s" if state.is_active() else "step s"
    print(tabulate(rows, ["job", "system", "peak GiB", time], floatfmt=("", "", ".2f", ".3f")))


if __name__ == "__main__":
    main()
