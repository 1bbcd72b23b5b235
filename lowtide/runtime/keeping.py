"""Keeps as many frozen weights on the device as fit beside a plan. They are copies, so giving one up costs nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lowtide.hosting import choices
from lowtide.hosting.cells import Cell, kept_bytes, kept_cells
from lowtide.hosting.tensor import Hosted, cell_of
from lowtide.policy import policy
from lowtide.runtime import steps
from lowtide.runtime.held import allocated_bytes, usable_bytes
from lowtide.runtime.job import Job, trained_among


def listen() -> None:
    steps.run_listeners.append(_before_run)


def _before_run(run: steps.Run, args: Sequence[Any]) -> None:
    """Only a step of one graph adds copies, since nothing else foresees all that a step will need."""
    program, step = run.program, steps.latest_step()
    if program.device.type != "cuda" or not (kept_cells or run.runner.plan.graph.hosting):
        return
    device, budget = program.device, program.options.budget
    limit = budget if isinstance(budget, int) else usable_bytes(device, 0, has_data=True)
    estimate = program.estimate(run.runner.plan, run.sizes)
    # The allocator's cached blocks may all be too short for the plan's largest tensor, which then needs new memory.
    largest = max((each.nbytes for each in estimate.lifetimes), default=0)
    needed = estimate.working + largest + Job.of(list(trained_among(args))).to_come
    spare = (1 - policy().unkept_share) * limit - allocated_bytes(device) - kept_bytes(device) - needed
    for cell in [each for each in kept_cells if each.device == device]:
        if spare < 0:
            cell.let_go()
            spare += cell.home.nbytes
    if step and not step.runs and program.may_be_last and budget != "min":
        if cells := _spread([cell_of(each) for each in args if _may_be_kept(each)], spare):
            torch.cuda.empty_cache()  # or a lasting copy would take part of a block that the plan needs whole
        for cell in cells:
            cell.keep()


def _may_be_kept(arg: Any) -> bool:
    if not isinstance(arg, Hosted) or arg.requires_grad or not choices.is_chosen(arg, "activations"):
        return False
    return cell_of(arg).kept is None and not cell_of(arg).is_shown and not choices.is_chosen(arg, "weights")


def _spread(cells: list[Cell], spare: float) -> list[Cell]:
    """An even share of every layer, so that each layer's work hides what is left of its transfers."""
    share, credit, chosen = spare / max(1, sum(cell.home.nbytes for cell in cells)), 0.0, []
    for cell in cells:
        credit += share * cell.home.nbytes
        if credit >= cell.home.nbytes:
            credit -= cell.home.nbytes
            chosen.append(cell)
    return chosen
