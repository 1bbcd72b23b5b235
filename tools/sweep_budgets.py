#!/usr/bin/env python3
"""Sweep byte budgets from the lowest peak to the unrewritten one, check that each is met, and plot memory against time.

Peaks are measured totals: weights and inputs included. The peers run as lowtide does, as ATen calls or through
Inductor. On a CPU the step has one thread and its time is the process's, which other processes disturb less.
"""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lowtide
from golden.deep import DEPTH, MODELS
from lowtide.compat.inductor import stock_activation_budget
from lowtide.measure.meter import MIB, seconds, working_bytes

RATIOS = (1.0, 0.7, 0.4, 0.2, 0.0)
STYLES = {"lowtide": "o-", "activation_memory_budget": "s--", "checkpointed layers": "^:"}


class Point(NamedTuple):
    system: str
    setting: str
    peak: int
    seconds: float
    budget: int | None = None


def measure(name: str, args: argparse.Namespace, prepare: Callable[[Any], Any], layers: int = 0) -> tuple[int, float]:
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(args.device):
        work = MODELS[name](args.scale)
    model = work.model
    model.checkpointed = layers
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *work.args))
    compiled = prepare(model)

    def step() -> None:
        compiled(*work.args).backward()
        model.zero_grad()

    def timed() -> float:
        start, wall = time.process_time(), seconds(step, args.device)
        return time.process_time() - start if args.device == "cpu" else wall

    step()
    peak = held + working_bytes(step, args.device, settle=False)
    return peak, min((timed() for _ in range(args.runs)), default=math.nan)


def sweep(name: str, args: argparse.Namespace) -> Iterator[Point]:
    def under(budget: int) -> tuple[int, float]:
        return measure(
            name, args, lambda x: lowtide.apply_passes(x, budget=budget, executor=args.executor, strict=True)
        )

    try:
        lowest, _ = under(1024)
    except lowtide.BudgetError as error:
        lowest = error.lowest
    highest, _ = under(1 << 50)
    for index in range(args.budgets):
        budget = lowest + round((1.01 * highest - lowest) * index / max(1, args.budgets - 1))
        yield Point("lowtide", f"{budget / MIB:.1f} MiB", *under(budget), budget)
    generates = args.executor == "inductor"
    for ratio in RATIOS if args.peers else ():
        with stock_activation_budget(ratio):
            result = measure(name, args, lambda x: torch.compile(x, backend="inductor" if generates else "aot_eager"))
        yield Point("activation_memory_budget", str(ratio), *result)
    for layers in range(DEPTH + 1) if args.peers else ():
        result = measure(name, args, torch.compile if generates else lambda eager: eager, layers)
        yield Point("checkpointed layers", str(layers), *result)


def plot(sweeps: dict[str, list[Point]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(sweeps), 3.6), layout="constrained")
    for axes, (name, points) in zip(figure.subplots(1, len(sweeps), squeeze=False)[0], sweeps.items(), strict=True):
        for system, style in STYLES.items():
            if own := [(point.peak / MIB, 1e3 * point.seconds) for point in points if point.system == system]:
                axes.plot(*zip(*own, strict=True), style, label=system, markersize=5)
        axes.set(title=name, xlabel="measured peak, MiB", ylabel="step, ms", xlim=0)
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--executor", choices=["aten", "inductor"], default="aten")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--budgets", type=int, default=10, help="how many")
    parser.add_argument("--scale", type=int, default=1, help="multiply each model's batch by this")
    parser.add_argument("--runs", type=int, default=5, help="timed steps, of which the fastest is shown; 0 for none")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="only check lowtide's budgets")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="needs matplotlib")
    args = parser.parse_args()
    if min(args.budgets, args.scale, args.runs if args.plot else 1) < 1:
        parser.error("--budgets and --scale must be at least 1, and so must --runs for a plot")
    if args.plot:
        import matplotlib  # noqa: F401  (so that its absence shows before the sweep)
    torch.set_num_threads(1)

    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "CPU, one thread"
    print(title := f"torch {torch.__version__}, {hardware}, executor={args.executor}", end="\n\n")
    sweeps, missed = {}, 0
    for name in args.models:
        sweeps[name] = points = list(sweep(name, args))
        over = [point.peak - point.budget if point.budget else None for point in points]
        verdicts = ["" if excess is None else "met" if excess <= 0 else f"OVER by {excess:,} bytes" for excess in over]
        missed += sum(verdict.startswith("OVER") for verdict in verdicts)
        rows = [(*x[:2], x.peak / MIB, 1e3 * x.seconds, verdict) for x, verdict in zip(points, verdicts, strict=True)]
        print(tabulate(rows, [name, "setting", "peak MiB", "step ms", "budget"], floatfmt=".1f"), "\n", flush=True)
    if args.plot:
        plot(sweeps, title, args.plot)
    sys.exit(f"{missed} budgets were exceeded" if missed else 0)


if __name__ == "__main__":
    main()
