"""One call of a graph, repeated op by op for a backward that the compiled one cannot serve.

A compiled backward cannot be differentiated, and it does not stop at the graph's own results. So each call keeps what
it takes to build eager's autograd graph after all: its inputs, and the states of the generators.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lowtide.compat.aot import Convention
from lowtide.compat.autograd import current_backward, graph_is_kept, nearest_before, replace_saved_tensors, version_of
from lowtide.compat.watching import Watch, watches_asked_for, when_backward_ends
from lowtide.errors import LowtideError, warn_once
from lowtide.execute.failures import generators_of, generators_set_to
from lowtide.execute.host import fetch, finish_transfers
from lowtide.remarks import Edit, Refusal, note_refusal
from lowtide.runtime.eager import InEager
from lowtide.runtime.saved import modified

_SECOND_ORDER = Refusal(
    "capture",
    "create_graph=True runs the compiled code again as written, so that call takes eager's memory under any budget",
    hint=Edit("give apply_passes a function with the forward and every backward in it"),
)
_WATCHED = Refusal(
    "capture",
    "the gradient of a returned activation is hooked, retained or asked for, so the compiled code runs again as "
    "written, and that call takes eager's memory under any budget",
    hint=Edit("compile the code before and after that activation separately"),
)


@dataclass(frozen=True)
class Recipe:
    """How to repeat a graph. Results are numbered as in `Returns`.

    `parents` has each result that has a history, with the nearest results on its gradient's way, which come before it.
    `twins` are the results that are the same tensor as an earlier one. `makers` has the nodes of the results that
    nothing writes to. `copied` are the inputs whose old contents forward reads and overwrites, and `devices` those on
    which it may draw.
    """

    in_eager: InEager
    convention: Convention
    parents: Mapping[int, Sequence[int]]
    twins: Mapping[int, int]
    makers: Mapping[int, fx.Node]
    copied: Collection[int]
    devices: Collection[torch.device]


@dataclass
class _Backward:
    """`stops` are the results whose gradients go through the caller's tensors: the watched ones, and all after them."""

    stops: set[int]
    has_stopped: bool = False


@dataclass
class _EagerGraph:
    """`grafts` are the results in whose place later ops read the caller's tensors."""

    inputs: dict[int, GradientEdge]
    results: dict[int, GradientEdge]
    grafts: dict[int, GradientEdge]
    # A second derivative's graph refers to it, and a backward through that frees it.
    is_lent: bool = False


class Repeat:
    def __init__(self, recipe: Recipe, args: Sequence[Any]) -> None:
        self.recipe, self._written = recipe, recipe.convention.written
        self.watches: dict[int, tuple[Watch, int]] = {}  # each with its tensor's version
        self._args: list[Any] | None = [self._keep(at, arg) for at, arg in enumerate(args)]
        self._versions = self._versions_now()
        self._generators = [each.clone_state() for each in generators_of(recipe.devices)]
        self._backwards: dict[int, _Backward] = {}
        self._graph: _EagerGraph | None = None

    @property
    def is_needed(self) -> bool:
        """Whether this backward needs it for the inputs' gradients."""
        backward = self._backwards.get(current_backward())
        return torch.is_grad_enabled() or (backward is not None and backward.has_stopped)

    def for_parents(self, index: int, tangent: Tensor) -> list[Tensor | None]:
        """What the gradient of one result adds to those of its parents, as far as they have to see it."""
        backward, parents = self._backward(), self.recipe.parents[index]
        if not (stops := [parent for parent in parents if parent in backward.stops]):
            return [None] * len(parents)
        backward.has_stopped = True
        graph = self._eager_graph()
        wanted = [(at, edges[at]) for edges in (graph.results, graph.grafts) for at in stops if at in edges]
        gradients = self._flow(graph, {index: tangent}, [edge for _, edge in wanted], keep=True)
        totals = _summed(zip((at for at, _ in wanted), gradients, strict=True))
        return [totals.get(parent) for parent in parents]

    def for_inputs(self, tangents: Mapping[int, Tensor], wanted: Sequence[int]) -> dict[int, Tensor | None]:
        graph = self._eager_graph()
        tangents = _summed((self.recipe.twins.get(at, at), tangent) for at, tangent in tangents.items())
        gradients = self._flow(graph, tangents, [graph.inputs[at] for at in wanted], keep=graph_is_kept())
        return dict(zip(wanted, gradients, strict=True))

    def use_home(self, position: int, home: Tensor, device: torch.device) -> None:
        """The plan has sent this input to the host, so let go of it on its device."""
        assert self._args
        if isinstance(kept := self._args[position], _Kept):
            replace_saved_tensors(kept.token.grad_fn, _OnHost(home, device).take)
        elif not kept.requires_grad and position not in self._written:
            self._args[position] = _OnHost(home, device)
            self._versions.pop(position, None)

    def release(self) -> None:
        self._args, self._versions, self._graph = None, {}, None

    def _keep(self, position: int, arg: Any) -> Any:
        """What is kept never gets this call's own node as its history, which would be a cycle that nothing collects."""
        if not isinstance(arg, Tensor):
            return arg
        if position in self.recipe.copied or (position in self._written and arg.grad_fn):
            arg = arg.clone()
        if arg.grad_fn:
            return _Kept(_Keep.apply(arg)[1])
        return arg if arg.requires_grad or isinstance(arg, nn.Parameter) else arg.detach()

    def _versions_now(self) -> dict[int, int]:
        tensors = ((at, arg) for at, arg in enumerate(self._args or ()) if isinstance(arg, Tensor))
        return {at: version_of(arg) for at, arg in tensors if not (at in self._written or arg.is_inference())}

    def _backward(self) -> _Backward:
        if (number := current_backward()) not in self._backwards:
            asked, stops = watches_asked_for(), set[int]()
            for index, (watch, _) in self.watches.items():
                # A later backward through a second derivative may ask for any result that the caller still has.
                is_watched = watch.is_on or watch in asked or (torch.is_grad_enabled() and watch.tensor() is not None)
                if is_watched or not stops.isdisjoint(self.recipe.parents[index]):
                    stops.add(index)
            self._backwards[number] = _Backward(stops)
            when_backward_ends(partial(self._end, number, is_kept=graph_is_kept()))
        return self._backwards[number]

    def _end(self, number: int, *, is_kept: bool) -> None:
        del self._backwards[number]
        if self._graph and (self._graph.grafts or not is_kept):  # a graft leads back to the nodes that hold this
            self._graph = None

    def _eager_graph(self) -> _EagerGraph:
        is_differentiated = torch.is_grad_enabled()
        grafts = self._callers_results() if is_differentiated else {}
        if self._graph and self._graph.grafts.keys() != grafts.keys():
            self._graph = None
        if self._graph and self._graph.is_lent and not graph_is_kept():
            self._graph = None
        if self._graph is None:
            why = _SECOND_ORDER if is_differentiated else _WATCHED
            if self._backward().has_stopped or is_differentiated:
                warn_once(why.reason, f"{why.reason}; {why.hint}.")
                note_refusal(why)
            with torch.enable_grad():
                self._graph = self._run(grafts)
        self._graph.is_lent |= is_differentiated
        return self._graph

    def _callers_results(self) -> dict[int, Tensor]:
        """A second derivative has to go through the watched tensors too."""
        stops = {parent for parents in self.recipe.parents.values() for parent in parents} & self._backward().stops
        found = {}
        for index in stops.intersection(self.recipe.makers):
            watch, version = self.watches[index]
            if (tensor := watch.tensor()) is not None and version_of(tensor) == version:
                found[index] = tensor
        return found

    def _run(self, grafts: Mapping[int, Tensor]) -> _EagerGraph:
        recipe, args = self.recipe, self._restored()
        inputs = {at: get_gradient_edge(arg) for at, arg in enumerate(args) if _is_trained(arg)}
        args = [arg.clone() if at in self._written else arg for at, arg in enumerate(args)]
        replaced, edges = {}, {}

        def graft(index: int, made: Tensor) -> Tensor:
            alias = grafts[index].view_as(made)
            replaced[index], edges[index] = get_gradient_edge(made), get_gradient_edge(alias)
            return alias

        with generators_set_to(recipe.devices, self._generators):
            outputs = recipe.in_eager.run_with_lifted(args, {recipe.makers[at]: partial(graft, at) for at in grafts})
        results = recipe.convention.results(args, outputs)
        numbers = {*recipe.parents, *recipe.convention.returns.with_tangent}.difference(recipe.twins)
        trained = {at: results[at] for at in numbers if _is_trained(results[at])}
        if self._backward().has_stopped and not grafts:
            _require_known_paths(trained, recipe.parents)
        return _EagerGraph(inputs, {at: get_gradient_edge(each) for at, each in trained.items()} | replaced, edges)

    def _restored(self) -> list[Any]:
        """Trained inputs come as views, so that a path from one of them to another is not followed here as well."""
        if self._args is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after it has been freed. Specify "
                "retain_graph=True if you need to backward through the graph a second time."
            )
        self._args = [arg.take() if isinstance(arg, _Kept | _OnHost) else arg for arg in self._args]
        versions = self._versions_now()
        if any(versions[at] != version for at, version in self._versions.items()):
            raise modified("an input, from which forward must be repeated for this backward")
        self._versions = versions
        return [arg.view_as(arg) if _is_trained(arg) else arg for arg in self._args]

    def _flow(
        self, graph: _EagerGraph, tangents: Mapping[int, Tensor], wanted: Sequence[GradientEdge], *, keep: bool
    ) -> Sequence[Tensor | None]:
        """A stop passes on only its own tangent. What reaches it from inside is part of that, or is yet to be."""
        tangents = {at: tangent for at, tangent in tangents.items() if at in graph.results}
        if not tangents or not wanted:
            return [None] * len(wanted)
        with ExitStack() as hooks:
            for at in self._backward().stops.intersection(graph.results):
                edge = graph.results[at]
                hooks.enter_context(edge.node.register_prehook(partial(_replaced, edge.output_nr, tangents.get(at))))
            roots, given = [graph.results[at] for at in tangents], list(tangents.values())
            return torch.autograd.grad(roots, wanted, given, keep, torch.is_grad_enabled(), allow_unused=True)


def _require_known_paths(results: Mapping[int, Tensor], parents: Mapping[int, Sequence[int]]) -> None:
    """A stop would swallow the gradient on a path that no tap has an edge for."""
    found = nearest_before({index: result for index, result in results.items() if result.grad_fn})
    if any(set(before).difference(parents.get(index, ())) for index, before in found.items()):
        raise LowtideError(
            "a returned activation is watched, but the trace did not show every path to it. Compile the code before "
            "and after it separately."
        )


def _summed(gradients: Iterable[tuple[int, Tensor | None]]) -> dict[int, Tensor]:
    totals: dict[int, Tensor] = {}
    for index, gradient in gradients:
        if gradient is not None:
            totals[index] = totals[index] + gradient if index in totals else gradient
    return totals


def _replaced(position: int, gradient: Tensor | None, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return *gradients[:position], gradient, *gradients[position + 1 :]


def _is_trained(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


@dataclass(frozen=True)
class _Kept:
    """An activation that autograd saves, so that a checkpoint can drop it and other hooks can move it."""

    token: Any

    def take(self) -> Tensor:
        return self.token.grad_fn.saved_tensors[0]


@dataclass(frozen=True)
class _OnHost:
    home: Tensor
    device: torch.device

    def take(self) -> Tensor:
        finish_transfers([self.device])
        return fetch(self.home, self.device)


class _Keep(torch.autograd.Function):
    """It saves an alias, whose history stays as it is. The second output keeps the node alive."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(alias := tensor.detach())
        return alias, torch.empty(0, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> Tensor | None:
        return gradient
