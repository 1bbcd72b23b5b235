"""Run random training programs through lowtide with its passes forced on, and compare them with eager."""

from __future__ import annotations

import argparse
import gc
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from lowtide.progress import progress
from tools.fuzz.campaign import run_seed
from tools.fuzz.ledger import Entry, Ledger
from tools.fuzz.shrink import shrink


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program; each next one adds 1")
    parser.add_argument("--count", type=int, default=200, help="how many programs to run")
    parser.add_argument("--inductor", type=int, default=20, metavar="N", help="for seeds divisible by N; 0 for none")
    parser.add_argument("--brief", action="store_true", help="one call, on two batches at most: much quicker")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--no-shrink", action="store_true", help="show failing programs as they were generated")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write failing programs here, not to the screen")
    parser.add_argument("--ledger", type=Path, metavar="FILE", help="note each outcome here, and skip the seeds in it")
    args = parser.parse_args()
    if args.count < 1 or args.inductor < 0:
        parser.error("--count must be at least 1, and --inductor at least 0")
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    gc.set_threshold(100_000)  # tracing makes objects by the million, and collecting them often is slow
    gc.freeze()  # what the imports made is never garbage, so no collection needs to visit it
    warnings.simplefilter("ignore", UserWarning)  # such as a variance of one element

    seeds, ledger = range(args.seed, args.seed + args.count), Ledger(args.ledger)
    remaining = [seed for seed in seeds if seed not in ledger.entries]
    with progress("fuzzing", len(remaining)) as bar, suppress(KeyboardInterrupt):
        for seed in remaining:
            executor = "inductor" if args.inductor and seed % args.inductor == 0 else "aten"
            program, outcome = run_seed(seed, executor, args.brief, args.device)
            ledger.add(Entry(seed, executor, program.step, outcome.fault, sorted(outcome.rules)))
            if outcome.fault:
                if not args.no_shrink:
                    program, outcome = shrink(program, outcome)
                print(f"seed {seed} {outcome.fault}: {outcome.detail.strip().partition(chr(10))[0][:200]}", flush=True)
                if args.save:
                    (args.save / f"seed_{seed}.py").write_text(program.source())
                    (args.save / f"seed_{seed}.txt").write_text(outcome.detail)
                else:
                    print(program.source())
            bar.advance(f"{len(ledger.failed(seeds))} failed")
    print(ledger.summary(seeds))
    sys.exit(bool(ledger.failed(seeds)))


if __name__ == "__main__":
    main()
