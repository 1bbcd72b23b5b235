"""Draws from a generator other than the global one, and what a generator's state says."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Generator, Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from lowtide.compat.schemas import OpOverload, argument_names
from lowtide.compat.threads import wrapped_in_this_thread

aten = torch.ops.aten

# Each takes a count of numbers that its sizes fix. Sampling by rejection, as `poisson` does, takes any count.
_FIXED_COUNT = {
    "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "normal", "normal_functional", "rand", "rand_like",
    "randint", "randint_like", "randn", "randn_like", "random", "randperm", "uniform",
}  # fmt: skip
# A CPU's state is a seed, a place in a block of numbers, and the block. A GPU's is a seed and an offset.
_CPU_PLACE, _CPU_INDEX, _GPU_OFFSET = slice(8, 24), slice(16, 24), slice(8, 16)


def _bernoulli_like(template: Tensor, p: float = 0.5, *, generator: Generator | None = None) -> Tensor:
    return torch.empty_like(template).bernoulli_(p, generator=generator)


_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define(
    "bernoulli(Tensor self, float p=0.5, *, Generator? generator=None) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded],
)
_library.impl("bernoulli", _bernoulli_like, "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::bernoulli", lambda template, *_, **__: torch.empty_like(template), lib=_library)
BERNOULLI_LIKE = torch.ops.lowtide.bernoulli.default


def drawing_in_eagers_layout() -> AbstractContextManager[None]:
    """torch traces `bernoulli_` as a draw into a contiguous tensor, whose elements get the numbers in another order."""
    return wrapped_in_this_thread(FunctionalTensorMode, "__torch_dispatch__", _functionalise)


def _functionalise(usual: Any, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if op is not aten.bernoulli_.float or args[0].is_contiguous():
        return usual(mode, op, types, args, kwargs)
    return usual(mode, aten.copy_.default, types, (args[0], usual(mode, BERNOULLI_LIKE, types, args, kwargs)), {})


@cache
def with_generator(draw: Any, device: torch.device) -> Callable[..., Any] | None:
    """A function that takes a `generator` too and gives the numbers that `draw` would, if there is one."""
    if draw is aten.native_dropout.default:
        return {"cpu": _dropout_on_cpu, "cuda": _dropout_on_cuda}.get(device.type)
    if not isinstance(draw, OpOverload) or draw.overloadpacket.__name__ not in _FIXED_COUNT:
        return None
    overloads = [getattr(draw.overloadpacket, name) for name in draw.overloadpacket.overloads()]
    twins = [each for each in overloads if _signature(each) == _signature(draw)]
    return next((each for each in twins if "generator" in argument_names(each)), None)


def _signature(target: OpOverload) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in target._schema.arguments if each.name != "generator"]


def _dropout_on_cpu(x: Tensor, p: float, train: bool | None, *, generator: Generator) -> tuple[Tensor, Tensor]:
    if train is False or not x.numel():  # nothing is drawn
        return aten.native_dropout.default(x, p, train)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return x.mul(mask).mul_(0.0 if p == 1 else 1 / (1 - p)), mask


def _dropout_on_cuda(x: Tensor, p: float, train: bool | None, *, generator: Generator) -> tuple[Tensor, Tensor]:
    if train is False or not x.numel() or p == 1:  # nothing is drawn
        return aten.native_dropout.default(x, p, train)
    dropped, mask = aten._fused_dropout.default(x, 1 - p, generator)
    return dropped, mask.view(torch.bool)


def distance(before: Tensor, after: Tensor, device: torch.device) -> int | None:
    """How far a generator went between two states, where they show it."""
    if device.type not in ("cpu", "cuda"):
        return None
    place, index = (_CPU_PLACE, _CPU_INDEX) if device.type == "cpu" else (_GPU_OFFSET, _GPU_OFFSET)
    if not all(torch.equal(before[part], after[part]) for part in (slice(place.start), slice(place.stop, None))):
        return None
    return int(after[index].view(torch.int64)) - int(before[index].view(torch.int64))
