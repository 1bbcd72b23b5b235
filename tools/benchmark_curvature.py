#!/usr/bin/env python3
"""Measure `lowtide.accumulate` beside curvlinops, after checking that they agree.

The peak is the allocator's, above the weights, the vector and the data. curvlinops is given the size of the data
and spared its determinism check, so that it makes no pass that it can do without.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import curvlinops
import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

import lowtide
from lowtide.measure.meter import MIB, seconds, working_bytes

WIDTHS = {"classifier": (256, 512, 512, 10), "vocabulary": (128, 128, 8000)}
OPERATORS = {"hessian": curvlinops.HessianLinearOperator, "gauss_newton": curvlinops.GGNLinearOperator}
BATCHES, ROWS = 2, 2048
LOSS = nn.CrossEntropyLoss()


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    data: list[tuple[Tensor, Tensor]]
    vector: list[Tensor]


def problem_of(widths: tuple[int, ...], device: str) -> Problem:
    torch.manual_seed(0)
    with torch.device(device):
        layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
        model = nn.Sequential(*layers[:-1])
        data = [(torch.randn(ROWS, widths[0]), torch.randint(widths[-1], (ROWS,))) for _ in range(BATCHES)]
    return Problem(model, data, [torch.randn_like(parameter) for parameter in model.parameters()])


def with_curvlinops(problem: Problem, matrix: str, gradient: bool) -> Callable[[], list[Tensor]]:
    parameters = list(problem.model.parameters())
    operator = OPERATORS[matrix](
        problem.model, LOSS, parameters, problem.data, check_deterministic=False, num_data=BATCHES * ROWS
    )
    return lambda: [*(operator.gradient_and_loss()[0] if gradient else []), *(operator @ problem.vector)]


def with_lowtide(problem: Problem, matrix: str, gradient: bool, **options: Any) -> Callable[[], list[Tensor]]:
    def run() -> list[Tensor]:
        asked = {matrix: problem.vector, "gradient": gradient}
        result = lowtide.accumulate(problem.model, LOSS, problem.data, **asked, **options, strict=True)
        return [*(result.gradient or []), *getattr(result, f"{matrix}_product")]

    return run


SYSTEMS = {
    "curvlinops": with_curvlinops,
    "lowtide": with_lowtide,
    "lowtide_aten": partial(with_lowtide, executor="aten"),
}


def time_of(run: Callable[[], object], device: str) -> float:
    """On one CPU thread this is processor time, which other work on the machine hardly moves."""
    if device == "cpu" and torch.get_num_threads() == 1:
        return timeit.Timer(run, timer=time.process_time).timeit(1)
    return seconds(run, device)


def measure(runs: dict[str, Callable[[], list[Tensor]]], device: str, rounds: int) -> dict[str, str]:
    expected, *others = (parameters_to_vector([part.contiguous() for part in run()]) for run in runs.values())
    if any((other - expected).norm() > 1e-4 * expected.norm() for other in others):
        raise SystemExit("lowtide and curvlinops disagree")
    # In turns, so that a busy machine slows all alike.
    times = zip(*([time_of(run, device) for run in runs.values()] for _ in range(rounds)), strict=True)
    return {
        name: f"{working_bytes(run, device) / MIB:.1f} MiB, {1e3 * statistics.median(taken):.0f} ms"
        for (name, run), taken in zip(runs.items(), times, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--runs", type=int, default=5, help="timed passes, of which the median is shown")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")

    hardware = torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {hardware}, {BATCHES} mini-batches of {ROWS} rows\n")
    rows = []
    for name, matrix, gradient in itertools.product(args.models, OPERATORS, (True, False)):
        problem = problem_of(WIDTHS[name], args.device)
        runs = {system: prepare(problem, matrix, gradient) for system, prepare in SYSTEMS.items()}
        asked = f"loss, gradient, {matrix}" if gradient else matrix
        rows.append({"model": name, "asked for": asked} | measure(runs, args.device, args.runs))
    print(tabulate(rows, headers="keys", tablefmt="github"))


if __name__ == "__main__":
    main()
