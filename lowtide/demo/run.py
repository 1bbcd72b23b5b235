"""Train under each system from the same weights, batches and seed, and print the comparison."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

import lowtide
from lowtide.demo.task import LENGTH, load_task
from lowtide.demo.training import Prepare, Run, train
from lowtide.measure.meter import MIB

# Reordering float32 sums changes the loss far less than this. Another dropout mask or a wrong update changes it more.
LOSS_TOLERANCE = 1e-4


def checkpointed(model: Any) -> Any:
    """Run eagerly, and recompute each layer during backward."""
    model.activation_checkpointing_enable()
    return model


SYSTEMS: dict[str, Prepare] = {
    "eager": lambda model: model,
    "checkpointing": checkpointed,
    # Without the option, Inductor draws other dropout masks and its losses cannot be compared.
    "torch.compile": lambda model: torch.compile(model, options={"fallback_random": True}),
    "lowtide": lambda model: lowtide.apply_passes(model),
}
USUAL_SYSTEMS = ("torch.compile", "lowtide")
UNCOMPILED = ("eager", "checkpointing")


def chosen_systems(names: Sequence[str], budgets: Sequence[str]) -> dict[str, Prepare]:
    """Eager always runs, and runs first, because the others are compared with it."""
    named = {name: SYSTEMS[name] for name in ("eager", *names)}
    return named | {f"lowtide, budget={budget}": partial(lowtide.apply_passes, budget=budget) for budget in budgets}


def run_demo(model_name: str | None, systems: dict[str, Prepare], steps: int, device: str) -> int:
    """Returns the exit status: 1 if the losses disagree."""
    task = load_task(model_name)
    weights = sum(parameter.numel() for parameter in task.model.parameters())
    print(f"Training {task.name} ({weights / 1e6:.1f}M weights) on the Python language reference:")
    print(f"{steps} steps of {task.batch_size} x {LENGTH} tokens, AdamW, float32, {device}, torch {torch.__version__}")
    runs = {}
    for system, prepare in systems.items():
        print(f"\n{system}" + ("" if system in UNCOMPILED else " (the first step compiles)"), flush=True)
        torch.compiler.reset()
        try:
            runs[system] = train(task, prepare, steps, device)
        except lowtide.BudgetError as error:
            print(f"  left out: {error}")
        except RuntimeError as error:
            if system != "torch.compile":  # only it needs a C++ compiler
                raise
            print(f"  left out, as it failed: {str(error).strip().splitlines()[0]}")
    print(f"\n{table(runs)}\n")
    print("The peak is the allocator's, above the weights and optimizer state that stay between steps.")
    return report_agreement(runs)


def table(runs: dict[str, Run]) -> str:
    headers = ["", "peak MiB", "of eager", "step s", "first step s", "first loss", "last loss"]
    eager_peak = runs["eager"].peak
    rows = [
        [name, run.peak / MIB, run.peak / eager_peak, run.step_seconds, run.first_step_seconds, *ends(run.losses)]
        for name, run in runs.items()
    ]
    return tabulate(rows, headers, floatfmt=["", ",.0f", ".0%", ".2f", ".1f", ".5f", ".5f"])


def ends(losses: list[float]) -> tuple[float, float]:
    return losses[0], losses[-1]


def report_agreement(runs: dict[str, Run]) -> int:
    for name, run in runs.items():
        for number, (loss, eager) in enumerate(zip(run.losses, runs["eager"].losses, strict=True), start=1):
            if not math.isclose(loss, eager, rel_tol=LOSS_TOLERANCE):
                print(f"The losses DISAGREE: at step {number}, {name} has {loss:.6f} and eager has {eager:.6f}.")
                return 1
    print(f"The losses agree at every step, to within {LOSS_TOLERANCE:.2%}.")
    return 0
