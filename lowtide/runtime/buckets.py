"""A backward under DDP that updates each bucket's weights once it is reduced.

The gradients then live only in DDP's buckets. The step that follows finds none on those weights, and passes them by.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.futures import Future
from torch.optim import Optimizer

from lowtide.compat.autograd import function_of, nodes_behind, unpacks_with_a_hook
from lowtide.compat.ddp import watching_buckets, why_unwatchable
from lowtide.compat.optimizers import hooks_after_step, hooks_before_step, step_for, without_schedulers_wrapper
from lowtide.compat.storages import is_sole_holder
from lowtide.execute.failures import note_partial_update
from lowtide.execute.signals import hold_signals, release_signals
from lowtide.policy import policy
from lowtide.remarks import Refusal, Rewrite, note_refusal, note_rewrite
from lowtide.runtime.optimizers import after_step
from lowtide.runtime.steps import latest_step

RULE = "schedule"
_KNOWN_FUNCTIONS = ("lowtide.", "torch.nn.", "torch.distributed.")


@torch.compiler.disable
def backward_and_update(loss: Tensor, optimizer: Optimizer) -> None:
    """`loss.backward()`, where `optimizer.step()` and `optimizer.zero_grad()` come next."""
    step = latest_step()
    ddp = step.ddp() if step else None
    if not step or ddp is None or not ddp.require_backward_grad_sync:
        return loss.backward()
    if reason := _why_not_in_parts(optimizer) or _why_weights_are_read_late(loss) or why_unwatchable(ddp):
        note_refusal(Refusal(RULE, f"updates wait for the end of backward, since {reason}"))
        return loss.backward()
    updates = _Updates(optimizer)
    hold_signals()  # until the step that follows has updated the other weights
    try:
        with watching_buckets(ddp, updates.on_bucket):
            loss.backward()
        updates.finish()
    except BaseException as error:
        if updates.updated:
            note_partial_update(error)
        release_signals()
        raise
    return note_rewrite(Rewrite(RULE, "updates the weights of each of DDP's buckets once it is reduced"))


def _why_not_in_parts(optimizer: Optimizer) -> str | None:
    kind = type(optimizer)
    if not kind.__module__.startswith("torch.optim.") or kind is torch.optim.LBFGS:
        return f"{kind.__name__} may need all gradients at once"
    own = without_schedulers_wrapper(optimizer)
    around = (getattr(own, "replaced", own), *hooks_before_step(optimizer), *hooks_after_step(optimizer))
    is_plain = all(each in (None, after_step) for each in around)
    return None if is_plain else "a hook or a wrapper on the optimizer's step may read the gradients"


def _why_weights_are_read_late(loss: Tensor) -> str | None:
    """Python that runs in backward can read any weight, also after that weight's last gradient."""
    for node in nodes_behind([loss]):
        if unpacks_with_a_hook(node):
            return "a checkpoint or a saved-tensor hook between graphs may read any weight during backward"
        if (function := function_of(node)) and not function.__module__.startswith(_KNOWN_FUNCTIONS):
            return f"the backward of {function.__name__} runs between graphs, and may read any weight"
    return None


class _Updates:
    def __init__(self, optimizer: Optimizer) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        # These updates run as written, with temporaries of a weight's size. A large one is left to the compiled step.
        largest = policy().updated_in_bucket * sum(weight.nbytes for weight in weights)
        self._optimizer, self._own = optimizer, {weight: weight.nbytes <= largest for weight in weights}
        self._is_on_host = all(weight.is_cpu for weight in weights)
        self._waiting: deque[tuple[list[Tensor], Future[Tensor]]] = deque()
        self.updated: list[Tensor] = []

    def on_bucket(self, gradients: Sequence[tuple[Tensor, Tensor]], reduction: Future[Tensor], is_last: bool) -> None:
        # A GPU's reduction counts as done once it is queued, and an update would stall backward's stream until it ends.
        # So there the updates wait for the last bucket, and overlap its reduction.
        can_update = is_last or self._is_on_host
        while can_update and self._waiting and self._waiting[0][1].done():
            self._update(*self._waiting.popleft())
        for weight, gradient in gradients:
            if weight in self._own:
                weight.grad = gradient
        self._waiting.append(([weight for weight, _ in gradients if self._own.get(weight)], reduction))

    def finish(self) -> None:
        while self._waiting:
            self._update(*self._waiting.popleft())
        for weight in self.updated:
            weight.grad = None

    def _update(self, weights: list[Tensor], reduction: Future[Tensor]) -> None:
        reduction.wait()
        # Code that read a weight without giving it a gradient may have its backward yet to come.
        weights = [weight for weight in weights if is_sole_holder(weight)]
        self.updated += weights
        limit, batch = policy().updated_together_bytes, list[Tensor]()
        for weight in weights:
            batch.append(weight)
            if weight is weights[-1] or sum(each.nbytes for each in batch) >= limit:
                step_for(self._optimizer, batch)
                batch = []
