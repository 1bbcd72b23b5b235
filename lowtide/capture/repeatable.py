"""Second derivatives through a part of a model that is compiled only because the whole model is.

A compiled backward cannot be differentiated. So under `create_graph=True` the graph runs again, as in eager.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from lowtide.compat.autograd import graph_is_kept, has_saved_tensor_hooks, version_of
from lowtide.compat.threads import PerThread
from lowtide.errors import warn_once
from lowtide.runtime.eager import InEager
from lowtide.runtime.saved import modified

is_repeatable: PerThread[bool] = PerThread()


def repeatable(run: Callable[..., Any], in_eager: InEager, written: Collection[int]) -> Callable[..., Any]:
    """`run` is the compiled graph, and `written` are the positions of the inputs that it changes."""

    def call(*args: Any) -> Any:
        if not is_repeatable.get() or has_saved_tensor_hooks():
            return run(*args)
        first = _Call.of(in_eager, args, written)
        outputs = list(run(*args))
        inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
        places = [at for at, each in enumerate(outputs) if isinstance(each, Tensor) and each.grad_fn]
        places = [at for at in places if not any(outputs[at] is each for each in inputs)]
        for at, output in zip(
            places, _Repeat.apply(first, places, *(outputs[at] for at in places), *inputs), strict=True
        ):
            outputs[at] = output
        return outputs

    return call


@dataclass(frozen=True)
class _Call:
    """A graph's arguments, and the generators, as they were before it ran."""

    in_eager: InEager
    args: Sequence[Any]
    versions: Sequence[tuple[Tensor, int]]
    written: Collection[int]
    random_states: tuple[Any, ...]

    @classmethod
    def of(cls, in_eager: InEager, args: Sequence[Any], written: Collection[int]) -> _Call:
        kept = _with_copies(args, written)
        versions = [(x, version_of(x)) for x in kept if isinstance(x, Tensor) and not x.is_inference()]
        return cls(in_eager, kept, versions, written, (torch.get_rng_state(), *get_device_states(*args)))

    def gradients(self, tangents: dict[int, Tensor]) -> Sequence[Tensor | None]:
        if any(version_of(tensor) != version for tensor, version in self.versions):
            raise modified("an input, from which forward must be repeated for a second derivative")
        # Through views, so that a path from one input to another is not followed here as well.
        args = [x.view_as(x) if isinstance(x, Tensor) and x.requires_grad else x for x in self.args]
        host_state, devices, device_states = self.random_states
        with torch.random.fork_rng(devices):
            torch.set_rng_state(host_state)
            set_device_states(devices, device_states)
            outputs = self.in_eager.run(_with_copies(args, self.written))
        inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
        given = [outputs[at] for at in tangents], inputs, list(tangents.values())
        return torch.autograd.grad(*given, create_graph=True, allow_unused=True)


def _with_copies(args: Sequence[Any], positions: Collection[int]) -> list[Any]:
    return [arg.clone() if at in positions else arg for at, arg in enumerate(args)]


class _Repeat(torch.autograd.Function):
    """It takes the graph's outputs and then its inputs. A first derivative goes to the outputs, a second past them."""

    @staticmethod
    def forward(ctx: Any, call: _Call, places: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.places = call, places
        return tuple(output.detach() for output in tensors[: len(places)])

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Any, ...]:
        call, ctx.call = ctx.call, ctx.call if graph_is_kept() else None
        present = {at: tangent for at, tangent in zip(ctx.places, tangents, strict=True) if tangent is not None}
        if not (torch.is_grad_enabled() and call and present):
            return None, None, *tangents, *[None] * (len(ctx.needs_input_grad) - len(tangents) - 2)
        warn_once(
            "repeated",
            "create_graph=True runs a part of a compiled model again, eagerly, so nothing is saved there. Give "
            "apply_passes a function with the forward and every backward in it.",
        )
        return None, None, *[None] * len(tangents), *call.gradients(present)
