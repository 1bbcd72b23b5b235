"""The `lowtide` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import torch

from lowtide.demo.run import SYSTEMS, USUAL_SYSTEMS, chosen_systems, run_demo
from lowtide.demo.training import MIN_STEPS
from lowtide.options import parse_budget


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lowtide", description="Lower the peak memory of PyTorch training.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train a language model with eager, torch.compile and lowtide, and compare memory, time and loss"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--model", help="a transformers causal model, by name or folder (default: a built-in small GPT)")
    demo.add_argument(
        "--systems",
        nargs="+",
        choices=list(SYSTEMS),
        default=USUAL_SYSTEMS,
        help=f"what to compare with eager (default: {' '.join(USUAL_SYSTEMS)})",
    )
    demo.add_argument("--budgets", nargs="+", default=(), help="also run lowtide under each of these: min, or a size")
    demo.add_argument("--steps", type=int, default=5, help="training steps for each system (default: %(default)s)")
    demo.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if args.steps < MIN_STEPS:
        demo.error(f"--steps must be at least {MIN_STEPS}: one to compile, one to measure memory and one to time")
    if args.device == "cuda" and not torch.cuda.is_available():
        demo.error("--device cuda: torch sees no GPU")
    for budget in args.budgets:
        try:
            parse_budget(budget)
        except ValueError as error:
            demo.error(str(error))
    return run_demo(args.model, chosen_systems(args.systems, args.budgets), args.steps, args.device)
