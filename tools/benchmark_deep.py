#!/usr/bin/env python3
"""Measure the models of golden/llamas.py beside checkpointing with a sharded head, and plot memory against time."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lowtide
from golden.llamas import MODELS, checkpointed
from lowtide.measure.meter import MIB, seconds, working_bytes

PEER = "torch.compile"
TITLES = {"full": "All weights, 8 x 256 tokens", "lora": "LoRA, padded batch", "long": "One sequence of 4,096"}


def _loss_of(model: Any) -> Callable[..., torch.Tensor]:
    return lambda **batch: model(**batch).loss


SYSTEMS: dict[str, Callable[[Any], Callable[..., torch.Tensor]]] = {
    "eager": _loss_of,
    PEER: lambda model: torch.compile(_loss_of(model)),
    "checkpointing, sharded head": checkpointed,
    "lowtide": lambda model: _loss_of(lowtide.apply_passes(model, strict=True)),
    'lowtide, "min"': lambda model: _loss_of(lowtide.apply_passes(model, budget="min", strict=True)),
}


def step_of(name: str, system: str, scale: int) -> Callable[[], float]:
    torch.manual_seed(0)
    model, batch = MODELS[name]()
    batch = {key: tensor.repeat(scale, 1) for key, tensor in batch.items()}
    loss_of = SYSTEMS[system](model.train())

    def step() -> float:
        (loss := loss_of(**batch)).backward()
        model.zero_grad()
        return loss.item()

    return step


def measured(name: str, args: argparse.Namespace) -> dict[str, tuple[float, float, float]]:
    """Each system's peak in MiB, its seconds and its loss. The systems take turns, so that they share any noise."""
    torch.compiler.reset()
    steps = {system: step_of(name, system, args.scale) for system in args.systems}
    losses = {system: step() for system, step in steps.items()}
    peaks = {system: working_bytes(step, settle=False) / MIB for system, step in steps.items()}
    turns = [{system: seconds(step) for system, step in steps.items()} for _ in range(args.runs)]
    return {x: (peaks[x], statistics.median(turn[x] for turn in turns), losses[x]) for x in steps}


def plot(results: dict[str, dict[str, tuple[float, float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * len(results), 3.4), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False, sharex=True)[0]
    for axes, (name, rows) in zip(panels, results.items(), strict=True):
        for (system, (peak, time, _)), marker in zip(rows.items(), "s^Doo", strict=False):
            axes.plot(peak, time, marker, label=system, markersize=8)
        axes.set(title=TITLES[name], xlabel="measured peak, MiB", xscale="log", ylim=(0, 1.15 * axes.get_ylim()[1]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("step, s")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(SYSTEMS))
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--scale", type=int, default=1, help="multiply each batch by this")
    parser.add_argument("--runs", type=int, default=7, help="timed steps, of which the median is shown")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="needs matplotlib")
    args = parser.parse_args()
    if min(args.scale, args.runs) < 1:
        parser.error("--scale and --runs must be at least 1")
    if args.plot:
        import matplotlib  # noqa: F401  (so that its absence shows before the measurements)
    results = {}
    for name in args.models:
        results[name] = measured(name, args)
        rows = [(system, *figures) for system, figures in results[name].items()]
        print(
            tabulate(rows, [name, "peak MiB", "step s", "loss"], floatfmt=("", ".1f", ".2f", ".5f")), "\n", flush=True
        )
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
