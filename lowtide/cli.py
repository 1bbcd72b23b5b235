"""The `lowtide` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

from lowtide.demo.run import SYSTEMS, USUAL_SYSTEMS, chosen_systems, run_demo
from lowtide.demo.training import MIN_STEPS
from lowtide.measure.calibrate import calibrate
from lowtide.options import parse_budget
from lowtide.sizing.command import add_fit
from lowtide.target.calibration import SETTING, calibration_file, entry_name, save
from lowtide.target.devices import target_of
from lowtide.target.machines import built_in


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lowtide", description="Lower the peak memory of PyTorch training.")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_demo(commands)
    add_fit(commands)
    _add_calibrate(commands)
    args = parser.parse_args(argv)
    if vars(args).get("device") == "cuda" and not torch.cuda.is_available():
        commands.choices[args.command].error("--device cuda: torch sees no GPU")
    return args.run(args)


def _add_device(command: argparse.ArgumentParser) -> None:
    command.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")


def _add_demo(commands: Any) -> None:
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
    _add_device(demo)
    demo.set_defaults(run=partial(_demo, demo))


def _demo(demo: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.steps < MIN_STEPS:
        demo.error(f"--steps must be at least {MIN_STEPS}: one to compile, one to measure memory and one to time")
    for budget in args.budgets:
        try:
            parse_budget(budget)
        except ValueError as error:
            demo.error(str(error))
    return run_demo(args.model, chosen_systems(args.systems, args.budgets), args.steps, args.device)


def _add_calibrate(commands: Any) -> None:
    summary = "measure this machine once, so that later plans are made for its real speeds"
    command = commands.add_parser("calibrate", help=summary, description=summary)
    _add_device(command)
    command.set_defaults(run=partial(_calibrate, command))


def _calibrate(command: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if (file := calibration_file()) is None:
        command.error(f"calibration is switched off by {SETTING}=0")
    device = torch.device(args.device)
    gpu = target_of(device).gpu
    print(f"Measuring {entry_name(gpu)}. Other work on this machine would distort the figures.", flush=True)
    constants = calibrate(device)
    rows = [(name, getattr(built_in(gpu), name), number) for name, number in constants.items()]
    print(tabulate(rows, ["constant", "built in", "measured"], floatfmt=".3g"))
    try:
        save(file, entry_name(gpu), constants)
    except OSError as error:
        command.error(f"cannot write {file}: {error}. {SETTING} can name another file")
    print(f"Saved in {file}")
    return 0
