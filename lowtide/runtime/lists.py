"""Lists of losses that wait for second derivatives. Each entry keeps its inputs, and its forward runs again for each.

The entries are either parts of one graph, or calls of one graph that wait together. A repeat of such a call runs only
the slice that the backward needs, and nothing of it is kept for the next backward.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Node

from lowtide.compat.autograd import base_of, has_saved_tensor_hooks, is_in_backward
from lowtide.execute.failures import generators_of, generators_set_to
from lowtide.runtime.eager import Changes
from lowtide.runtime.recipe import Recipe
from lowtide.runtime.slices import Slice
from lowtide.runtime.unsaved import unsaved

States = Sequence[torch.Generator]


class Listing:
    """The calls of one graph that can still be differentiated.

    While it `saves_nothing`, a call that is in a list runs a plan without a backward. That begins with a backward that
    no plan could serve, and ends with a call whose whole life has seen none.
    """

    def __init__(self, recipe: Recipe, *, is_allowed: bool, has_limit: bool, has_break: bool) -> None:
        self.recipe, self.is_allowed, self.has_limit = recipe, is_allowed, has_limit
        self.unplannable_backwards = 0
        self._waiting: WeakSet[Call] = WeakSet()
        self._lock = threading.Lock()
        self.saves_nothing = has_break and is_allowed and not has_limit and _is_differentiated_again(recipe)

    def add(self, call: Call) -> None:
        with self._lock:
            if other := next(iter(self._waiting), None):  # if there are more, they know already
                other.has_company = call.has_company = True
            self._waiting.add(call)

    def remove(self, call: Call) -> None:
        with self._lock:
            self._waiting.discard(call)


def _is_differentiated_again(recipe: Recipe) -> bool:
    """Code that has kept the graphs of a list after one gradient is going to ask for more."""
    if not recipe.in_eager.module.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        return False
    return bool(recipe.slices and recipe.slices.keeps_graph_of(recipe.nodes_of(recipe.trained)) and recipe.is_a_list)


class Call:
    """Make it before forward runs, and call `after_forward` when that is over."""

    def __init__(self, listing: Listing, args: Sequence[Any]) -> None:
        self.listing, self._recipe, self.has_company = listing, listing.recipe, False
        self._was_repeated, self._unplannable_before = False, listing.unplannable_backwards
        self.generators = self._generators_after = _states(self._recipe)
        self._draws: Mapping[Node, States] | None = None
        # The calls of a layer, or of a cell in a recurrence, wait together too, but each feeds the next.
        if not any(isinstance(arg, Tensor) and arg.grad_fn for arg in args):
            listing.add(self)
        # A checkpoint repeats the call, and must get the same saved tensors.
        may_change = not (has_saved_tensor_hooks() or is_in_backward())
        self.saves_nothing = listing.saves_nothing and may_change and self.is_listed

    @property
    def is_listed(self) -> bool:
        recipe = self._recipe
        return self.listing.is_allowed and recipe.slices is not None and (self.has_company or recipe.is_a_list)

    def after_forward(self) -> None:
        self._generators_after = _states(self._recipe)

    def note_backward(self, *, needs_a_repeat: bool) -> None:
        """A repeat has served it, perhaps only because this call saved nothing."""
        self._was_repeated = True
        if needs_a_repeat:
            self.listing.unplannable_backwards += 1
            self.listing.saves_nothing = True

    def __del__(self) -> None:
        if self._was_repeated and self.listing.unplannable_backwards == self._unplannable_before:
            self.listing.saves_nothing = False

    def results(
        self, args: Sequence[Any], wanted: Collection[int], watched: Collection[int], changes: Changes, *, least: int
    ) -> dict[int, Any]:
        """The `wanted` results, with a history. If they come from at `least` so many entries, those save nothing."""
        recipe, slices = self._recipe, self._recipe.slices
        assert slices
        if self._draws is None:
            self._draws = self._find_draws(args)
        nodes, given = recipe.nodes_of(wanted), dict[Node, Any]()
        outer = slices.down_to_exits(nodes, recipe.nodes_of(watched))
        entries, users = slices.entries(outer.exits), recipe.convention.returns.users
        if len(entries) < least or any(at not in users for at in wanted):  # an exit is a copy, which has no base
            outer, entries = slices.for_results(nodes), []
        places = [at for at, arg in enumerate(args) if _is_operand(arg, at in recipe.convention.written)]
        others = [None if at in places else arg for at, arg in enumerate(args)]
        for exits in entries:
            entry = partial(self._run_entry, slices.for_exits(exits), exits, others, places)
            given |= zip(exits, unsaved(entry, [args[at] for at in places]), strict=True)
        given = {node: changes[node](value) if node in changes else value for node, value in given.items()}
        values = dict(zip(nodes, self._run(outer, args, nodes, given, changes), strict=True))
        return {at: values[recipe.nodes[at]] if at in users else base_of(values[recipe.nodes[at]]) for at in wanted}

    def _run_entry(
        self,
        entry: Slice,
        exits: Sequence[Node],
        others: Sequence[Any],
        places: Sequence[int],
        operands: Sequence[Tensor],
        _: bool,
    ) -> list[Tensor]:
        slices = self._recipe.slices
        assert slices
        placed, found = dict(zip(places, operands, strict=True)), dict[Node, Tensor]()

        def take(node: Node, value: Tensor) -> Tensor:
            found[node] = value.clone() if slices.may_change(node) else value  # on the way to another exit
            return value

        args = [placed.get(at, arg) for at, arg in enumerate(others)]
        self._run(entry, args, (), {}, {node: partial(take, node) for node in exits})
        return [found[node] for node in exits]

    def _run(
        self, part: Slice, args: Sequence[Any], wanted: Sequence[Node], given: Mapping[Node, Any], changes: Changes
    ) -> list[Any]:
        recipe, draws, latest = self._recipe, self._draws or {}, self.generators

        def set_generators(node: Node) -> None:
            nonlocal latest
            if draws.get(node, latest) is not latest:
                latest = draws[node]
                for generator, state in zip(generators_of(recipe.devices), latest, strict=True):
                    generator.set_state(state.get_state())

        with generators_set_to(recipe.devices, self.generators):
            return self._run_nodes(part, args, wanted, given, changes, set_generators)

    def _run_nodes(
        self,
        part: Slice,
        args: Sequence[Any],
        wanted: Sequence[Node],
        given: Mapping[Node, Any],
        changes: Changes,
        before: Callable[[Node], None],
    ) -> list[Any]:
        written = self._recipe.convention.written
        return self._recipe.in_eager.run_nodes(part.nodes, args, wanted, given, changes, before, written)

    def _find_draws(self, args: Sequence[Any]) -> Mapping[Node, States]:
        """The generators' states before each node, since a slice leaves out the draws of other entries."""
        slices = self._recipe.slices
        assert slices
        if _are_equal(self.generators, self._generators_after):
            return {}
        with saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
            draws, final = self._survey(slices.without_derivatives, args)
        if not slices.derivatives or _are_equal(final, self._generators_after):
            return draws
        return self._survey(slices.whole, args)[0]

    def _survey(self, part: Slice, args: Sequence[Any]) -> tuple[Mapping[Node, States], States]:
        recipe, draws, latest = self._recipe, dict[Node, States](), self.generators

        def note(node: Node) -> None:
            nonlocal latest
            if not _are_equal(latest, generators_of(recipe.devices)):
                latest = _states(recipe)
            draws[node] = latest

        with generators_set_to(recipe.devices, self.generators):
            self._run_nodes(part, args, (), {}, {}, note)
            return draws, _states(recipe)


def _is_operand(arg: Any, is_written: bool) -> bool:
    """Autograd checks that an operand stays as it is. A running average does not, and no gradient depends on it."""
    return isinstance(arg, Tensor) and not arg.is_inference() and (arg.requires_grad or not is_written)


def _states(recipe: Recipe) -> States:
    return [generator.clone_state() for generator in generators_of(recipe.devices)]


def _are_equal(some: States, others: States) -> bool:
    return all(torch.equal(one.get_state(), other.get_state()) for one, other in zip(some, others, strict=True))
