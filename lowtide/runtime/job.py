"""What a job holds for a graph's weights besides the graph's own tensors, now or once its optimizer has stepped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from lowtide.compat.dispatch import tree_leaves
from lowtide.compat.optimizers import SchedulerAware
from lowtide.hosting.choices import keeps_gradient
from lowtide.hosting.tensor import Hosted
from lowtide.runtime.optimizers import existing, offloaded, weights_of
from lowtide.runtime.storages import storages_in
from lowtide.target.devices import target_of

# Adam has two of a weight's size at a time.
_TEMPORARIES = 2


class Job(NamedTuple):
    """Bytes, for the weights that one graph trains. `state` includes what is `to_come`."""

    gradients: int = 0
    state: int = 0
    to_come: int = 0
    temporaries: int = 0  # of the update
    has_update: bool = False

    @classmethod
    def of(cls, weights: Sequence[Tensor]) -> Job:
        owned = list(_by_optimizer(weights))
        present = [
            entry for optimizer, own in owned for each in own for entry in tree_leaves(optimizer.state.get(each))
        ]
        to_come = sum(_state_to_come(optimizer, own) for optimizer, own in owned)
        state = _bytes_of(present) + to_come
        temporaries = max((temporary_bytes(optimizer, own) for optimizer, own in owned), default=0)
        return cls(full_bytes(filter(keeps_gradient, weights)), state, to_come, temporaries, bool(owned))

    def beside_the_graph(self, *, adds: bool) -> int:
        """`adds` says that the weights have gradients from an earlier batch."""
        return self.state + (self.gradients if adds else 0)

    @property
    def during_the_update(self) -> int:
        """The bytes above the weights."""
        return self.gradients + self.state + self.temporaries


def trained_among(args: Iterable[Any]) -> Iterator[nn.Parameter]:
    return (arg for arg in args if isinstance(arg, nn.Parameter) and arg.requires_grad)


def temporary_bytes(optimizer: Optimizer, weights: Sequence[Tensor]) -> int:
    """An update outside the compiled code has no plan, so its temporaries can only be guessed."""
    settings = optimizer.defaults
    is_in_place = type(optimizer) is SGD and not any(map(settings.get, ("weight_decay", "nesterov", "maximize")))
    is_compiled = isinstance(vars(optimizer).get("step"), SchedulerAware)
    if is_in_place or is_compiled or settings.get("fused"):
        return 0
    sizes, foreach = [full_bytes([weight]) for weight in weights], settings.get("foreach", False)
    takes_all_at_once = foreach or (foreach is None and not target_of(weights[0].device).is_cpu)
    return sum(sizes) if takes_all_at_once else _TEMPORARIES * max(sizes)


def _by_optimizer(weights: Sequence[Tensor]) -> Iterator[tuple[Optimizer, list[Tensor]]]:
    left = set(weights)
    for optimizer in list(existing):
        if own := [weight for weight in weights_of(optimizer) if weight in left]:
            left.difference_update(own)
            yield optimizer, own


def _state_to_come(optimizer: Optimizer, weights: Sequence[Tensor]) -> int:
    if optimizer in offloaded or optimizer.state:
        return 0
    wanted = set(weights)
    return sum(
        moments_of(group) * full_bytes(weight for weight in group["params"] if weight in wanted)
        for group in optimizer.param_groups
    )


def moments_of(settings: dict[str, Any]) -> int:
    """How many tensors of a weight's size an optimizer will keep, going by the settings that torch's own have."""
    if "betas" in settings:
        return 3 if settings.get("amsgrad") else 2
    return ("eps" in settings) + bool(settings.get("momentum"))


def full_bytes(weights: Iterable[Tensor]) -> int:
    """Those on the host count too."""
    return sum(weight.nbytes if isinstance(weight, Hosted) else _bytes_of([weight]) for weight in set(weights))


def _bytes_of(tensors: Iterable[Any]) -> int:
    return sum(storages_in(tensors).values())
