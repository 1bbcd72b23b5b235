"""One call of a graph, repeated op by op for a backward that the compiled one cannot serve.

A compiled backward cannot be differentiated, and it does not stop at the graph's own results. So each call keeps what
it takes to build eager's autograd graph after all: its inputs, and the states of the generators.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lowtide.compat.autograd import current_backward, graph_is_kept, nearest_before, replace_saved_tensors, version_of
from lowtide.compat.batching import is_batched
from lowtide.compat.subclass import without_subclass_functions
from lowtide.compat.watching import Watch, watches_asked_for, when_backward_ends
from lowtide.errors import LowtideError, warn_once
from lowtide.execute.failures import generators_set_to
from lowtide.hosting.link import finish_transfers
from lowtide.lazy.recorder import memory_of
from lowtide.remarks import Edit, Refusal, Rewrite, note_refusal, note_rewrite
from lowtide.runtime.eager import Changes
from lowtide.runtime.lists import Call, Listing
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
STREAMED = Rewrite("stream", "each entry of a list keeps its inputs, and runs again as written for each derivative")
_OVER_BUDGET = Refusal(
    "stream",
    "each entry of a list runs again as written for its derivatives, and takes eager's memory under any budget",
    hint="use smaller entries, or lowtide.accumulate",
)


@dataclass
class _Backward:
    """`stops` are the results whose gradients go through the caller's tensors: the watched ones, and all after them."""

    stops: set[int]
    has_stopped: bool = False


@dataclass(eq=False)
class _EagerGraph:
    """`grafts` are the results in whose place later ops read the caller's tensors."""

    inputs: dict[int, GradientEdge]
    results: dict[int, GradientEdge]
    grafts: dict[int, GradientEdge]
    # A second derivative's graph refers to it, and a backward through that frees it.
    is_lent: bool = False


class Repeat:
    def __init__(self, listing: Listing, args: Sequence[Any]) -> None:
        self.recipe, self._written = listing.recipe, listing.recipe.convention.written
        self.call = Call(listing, args)
        self.watches: dict[int, tuple[Watch, int]] = {}  # each with its tensor's version
        self._args: list[Any] | None = [self._keep(at, arg) for at, arg in enumerate(args)]
        self._versions = self._versions_now()
        self._backwards: dict[int, _Backward] = {}
        self._graph: _EagerGraph | None = None
        # In a list, the graphs of its slices. Each belongs to the derivatives that were taken of it.
        self._lent: weakref.WeakValueDictionary[Any, _EagerGraph] = weakref.WeakValueDictionary()
        self._spent: frozenset[int] = frozenset()  # the results whose graph eager has freed

    def is_needed(self, results: Collection[int]) -> bool:
        """Whether a backward from these results needs it for the inputs' gradients."""
        backward = self._backwards.get(current_backward())
        if torch.is_grad_enabled() or (backward is not None and backward.has_stopped) or self.call.saves_nothing:
            return True
        # The entries are differentiated one by one, and a compiled backward would serve only one of them.
        may_stream = graph_is_kept() and not self.call.listing.has_limit
        return may_stream and bool(self._apart_from(results)) and self.call.is_listed

    def for_parents(self, index: int, tangent: Tensor) -> list[Tensor | None]:
        """What the gradient of one result adds to those of its parents, as far as they have to see it."""
        backward, parents = self._backward(), self.recipe.parents[index]
        if not (stops := [parent for parent in parents if parent in backward.stops]):
            return [None] * len(parents)
        backward.has_stopped = True
        graph = self._eager_graph({index: tangent})
        wanted = [(at, edges[at]) for edges in (graph.results, graph.grafts) for at in stops if at in edges]
        gradients = self._flow(graph, {index: tangent}, [edge for _, edge in wanted], keep=True)
        totals = _summed(zip((at for at, _ in wanted), gradients, strict=True))
        return [totals.get(parent) for parent in parents]

    def for_inputs(self, tangents: Mapping[int, Tensor], wanted: Sequence[int]) -> dict[int, Tensor | None]:
        if not self._spent.isdisjoint(tangents):
            raise _freed()
        if self.call.is_listed:
            self.call.note_backward(needs_a_repeat=self._is_unplannable(tangents))
        tangents = _summed((self.recipe.twins.get(at, at), tangent) for at, tangent in tangents.items())
        if self.call.is_listed:
            tangents = {at: tangent for at, tangent in tangents.items() if not self._is_cut_off(at)}
        graph = self._eager_graph(tangents)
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

    def spend(self, results: Collection[int]) -> bool:
        """A backward from these results does not keep the graph. Says whether another entry can still have one."""
        self._spent |= frozenset(self.recipe.convention.returns.with_tangent) - (left := self._apart_from(results))
        if left - self._spent:
            return True
        self._args, self._versions, self._graph = None, {}, None
        self.call.listing.remove(self.call)
        return False

    def _apart_from(self, results: Collection[int]) -> frozenset[int]:
        """The results of the entries that have none of these."""
        if len(results) == len(self.recipe.convention.returns.with_tangent):
            return frozenset()
        return frozenset(at for entry in self.recipe.entries if entry.isdisjoint(results) for at in entry)

    def _is_unplannable(self, results: Collection[int]) -> bool:
        """Whether this backward is a second derivative's, or leaves out some entries."""
        assert self.recipe.slices
        is_of_a_gradient = not self.recipe.slices.derivatives.isdisjoint(self.recipe.nodes_of(results))
        return torch.is_grad_enabled() or is_of_a_gradient or bool(self._apart_from(results))

    def _is_cut_off(self, index: int) -> bool:
        """Whether its tap has handed all of its gradient to the results before it."""
        recipe = self.recipe
        assert recipe.slices
        cuts = [recipe.makers[at] for at in self._stops_before([index]) if at in recipe.makers]
        return bool(cuts) and recipe.slices.is_cut_off(recipe.nodes[index], cuts)

    def _stops_before(self, results: Iterable[int]) -> set[int]:
        return {parent for at in results for parent in self.recipe.parents.get(at, ())} & self._backward().stops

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

    def _eager_graph(self, tangents: Mapping[int, Tensor]) -> _EagerGraph:
        if self.call.is_listed:
            return self._graph_of_entries(tangents)
        is_differentiated = torch.is_grad_enabled()
        grafts = self._callers_results(self.recipe.parents) if is_differentiated else {}
        if self._graph and self._graph.grafts.keys() != grafts.keys():
            self._graph = None
        if self._graph and self._graph.is_lent and not graph_is_kept():
            self._graph = None
        if self._graph is None:
            if self._backward().has_stopped or is_differentiated:
                _announce(_SECOND_ORDER if is_differentiated else _WATCHED)
            with torch.enable_grad():
                self._graph = self._run(grafts, self._whole)
        self._graph.is_lent |= is_differentiated
        return self._graph

    def _graph_of_entries(self, tangents: Mapping[int, Tensor]) -> _EagerGraph:
        is_differentiated, stops = torch.is_grad_enabled(), self._backward().stops
        self._graph = None  # from before it had company
        if is_differentiated and not self.recipe.is_a_list:
            _announce(_SECOND_ORDER)
        elif self._backward().has_stopped and not is_differentiated:
            _announce(_WATCHED)
        elif self.call.listing.has_limit:
            _announce(_OVER_BUDGET)
        note_rewrite(STREAMED)
        grafts = self._callers_results(tangents) if is_differentiated else {}
        wanted = {*tangents, *self._stops_before(tangents)}
        key = frozenset(wanted), frozenset(stops), frozenset(grafts)
        if graph_is_kept() and (lent := self._lent.get(key)):
            return lent
        # One entry may keep its activations while it is differentiated. But the caller may put the gradients of losses
        # in a list again, for Hessian products.
        is_from_a_loss = self._backward().has_stopped or all(each.numel() == 1 for each in tangents.values())
        least = 1 if is_differentiated and is_from_a_loss and not any(map(is_batched, tangents.values())) else 2
        with torch.enable_grad():
            graph = self._run(
                grafts, lambda args, changes: self.call.results(args, wanted, wanted & stops, changes, least=least)
            )
        if is_differentiated:
            self._lent[key] = graph
        return graph

    def _whole(self, args: Sequence[Any], changes: Changes) -> dict[int, Any]:
        recipe = self.recipe
        args = [arg.clone() if at in self._written else arg for at, arg in enumerate(args)]
        with generators_set_to(recipe.devices, self.call.generators):
            results = recipe.convention.results(args, recipe.in_eager.run_with_lifted(args, changes))
        return {at: results[at] for at in recipe.trained}

    def _callers_results(self, results: Iterable[int]) -> dict[int, Tensor]:
        """A second derivative of these has to go through the watched tensors too."""
        stops = self._stops_before(results)
        found = {}
        for index in stops.intersection(self.recipe.makers):
            watch, version = self.watches[index]
            if (tensor := watch.tensor()) is not None and version_of(tensor) == version:
                found[index] = tensor
        return found

    def _run(
        self, grafts: Mapping[int, Tensor], run: Callable[[Sequence[Any], Changes], dict[int, Any]]
    ) -> _EagerGraph:
        recipe, args = self.recipe, self._restored()
        inputs = {at: get_gradient_edge(arg) for at, arg in enumerate(args) if _is_trained(arg)}
        replaced, edges = {}, {}

        def graft(index: int, made: Tensor) -> Tensor:
            alias = _in_place_of(made, grafts[index])
            replaced[index], edges[index] = get_gradient_edge(made), get_gradient_edge(alias)
            return alias

        results = run(args, {recipe.makers[at]: partial(graft, at) for at in grafts})
        trained = {at: result for at, result in results.items() if _is_trained(result)}
        if self._backward().has_stopped and not grafts:
            _require_known_paths(trained, recipe.parents, self._backward().stops)
        return _EagerGraph(inputs, {at: get_gradient_edge(each) for at, each in trained.items()} | replaced, edges)

    def _restored(self) -> list[Any]:
        """Trained inputs come as views, so that a path from one of them to another is not followed here as well."""
        if self._args is None:
            raise _freed()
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
            gradients = torch.autograd.grad(roots, wanted, given, keep, torch.is_grad_enabled(), allow_unused=True)
        if graph in self._lent.values():
            _hand_over(graph, gradients, given)
        return gradients


def _announce(why: Refusal) -> None:
    warn_once(why.reason, f"{why.reason}; {why.hint}.")
    note_refusal(why)


def _hand_over(graph: _EagerGraph, gradients: Iterable[Tensor | None], tangents: Sequence[Tensor]) -> None:
    """The graph is at hand for as long as these derivatives of it hold its activations anyway."""
    for gradient in gradients:
        node: Any = None if gradient is None else gradient.grad_fn
        if node is not None and not any(gradient is each for each in tangents):
            node.metadata["lowtide graph"] = graph


def _in_place_of(made: Tensor, callers: Tensor) -> Tensor:
    """It has the history of the caller's tensor. One that is lazy stays so, since the caller may keep it in a list."""
    with without_subclass_functions():
        return _Graft.apply(callers, made.detach()) if memory_of(callers) else callers.view_as(made)


def _freed() -> RuntimeError:
    return RuntimeError(
        "Trying to backward through the graph a second time, after it has been freed. Specify retain_graph=True if "
        "you need to backward through the graph a second time."
    )


def _require_known_paths(results: Mapping[int, Tensor], parents: Mapping[int, Sequence[int]], stops: set[int]) -> None:
    """A stop would swallow the gradient on a path that no tap has an edge for."""
    found = nearest_before({index: result for index, result in results.items() if result.grad_fn})
    if any(stops.intersection(before).difference(parents.get(index, ())) for index, before in found.items()):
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
        return self.home.to(self.device, copy=True)


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, history: Tensor, values: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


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
