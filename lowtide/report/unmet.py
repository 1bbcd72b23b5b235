"""Warns where an option turns out not to hold for the whole of a step."""

from __future__ import annotations

from torch.optim import Optimizer

from lowtide.errors import warn_once
from lowtide.runtime import optimizers, steps
from lowtide.runtime.job import temporary_bytes
from lowtide.runtime.optimizers import weights_of
from lowtide.runtime.storages import storages_in
from lowtide.units import size_text

# The first update makes the state, and the second is like all later ones.
_CHECKED_UPDATES = 2


def listen() -> None:
    steps.listeners.append(_check_activations)
    optimizers.listeners.append(_check_update)


def _check_activations(step: steps.Step) -> None:
    asked = [run for run in step.runs if run.program.options.offloads("activations")]
    details = (each.detail for run in asked for each in run.runner.plan.rewrites if each.rule == "offload")
    if asked and not any("activations" in detail for detail in details):
        warn_once(
            "no activations",
            'offload="activations" moves nothing in this step: no large tensor waits for backward for as long as its '
            "transfers would take.",
        )


def _check_update(optimizer: Optimizer) -> None:
    """An update outside the compiled code has no plan, so its temporaries can only be guessed."""
    step = steps.latest_step()
    if optimizers.stepped[optimizer] > _CHECKED_UPDATES or not (step and step.ledger and step.ledger.budget):
        return
    read = {given.storage for run in step.runs for given in run.inputs}
    weights = [weight for weight in weights_of(optimizer) if weight.grad is not None]
    if read.isdisjoint(storages_in(weights)):
        return
    held = step.ledger.held.on(weights[0].device, has_data=True).total
    if (peak := held + temporary_bytes(optimizer, weights)) > step.ledger.budget:
        warn_once(
            f"update over {step.ledger.budget}",
            f"the update of {type(optimizer).__name__} runs outside the compiled code, and may reach {size_text(peak)} "
            f"under a budget of {size_text(step.ledger.budget)}. {size_text(held)} are held as it ends, such as "
            "weights, gradients and optimizer state. Give apply_passes the whole step, with the update in it.",
        )
