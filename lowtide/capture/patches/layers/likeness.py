"""Whether one layer's trace is right for another. It is if the other passes the guards that the trace left."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sized
from functools import cache, partial
from numbers import Number
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import ChainedSource, is_from_source
from torch._guards import Guard, Source

# Guards that two objects of one form both pass. Any other needs the same object, or an equal constant.
_ON_FORM = {
    "CLOSURE_MATCH",
    "DICT_CONTAINS",
    "DICT_KEYS_MATCH",
    "DICT_NOT_CONTAINS",
    "EMPTY_NN_MODULE_HOOKS_DICT",
    "HASATTR",
    "NOT_NONE_MATCH",
    "NOT_PRESENT_IN_GENERIC_DICT",
    "SEQUENCE_LENGTH",
    "TENSOR_MATCH",
    "TYPE_MATCH",
}
_CONSTANTS = (Number, str, bytes, type(None), torch.dtype, torch.device)
_CONTAINERS = (dict, list, tuple, set, frozenset)


def mover(old: Source, new: Source) -> Callable[[Any], Any]:
    """A function that gives, for a source which starts from `old`, the same path from `new`."""

    @cache
    def moved(source: Any) -> Any:
        if source == old or not isinstance(source, ChainedSource):
            return new if source == old else source
        parts = {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
        return dataclasses.replace(source, **{name: moved(x) for name, x in parts.items() if isinstance(x, Source)})

    return moved


class Conditions:
    """What Dynamo has assumed of the layer at `root`."""

    def __init__(self, output: Any, root: Source) -> None:
        self._output, self._root = output, root
        own = (guard for guard in output.guards if is_from_source(guard.originating_source, root))
        self._guards = list({_meaning(guard): guard for guard in own}.values())
        self._ordered = [source for source in output.guard_on_key_order if is_from_source(source, root)]
        self.tensors = [guard.originating_source for guard in self._guards if _kind(guard) == "TENSOR_MATCH"]
        self.value_at = _evaluator(output)

    def hold_for(self, moved: Callable[[Any], Any]) -> bool:
        twins: dict[int, Any] = {}
        for guard in self._guards:
            try:
                ours, theirs = (self.value_at(x) for x in (guard.originating_source, moved(guard.originating_source)))
            except (AttributeError, LookupError, TypeError):  # the other layer lacks that path
                return False
            if not self._passes(guard, ours, theirs, twins):
                return False
        return len(set(map(id, twins.values()))) == len(twins)

    def impose_on(self, moved: Callable[[Any], Any]) -> None:
        """Guard the other layer in the same way. Its tensors get their guards as they become inputs."""
        self._output.guard_on_key_order.update(map(moved, self._ordered))
        for guard in (guard for guard in self._guards if _kind(guard) != "TENSOR_MATCH"):
            check = guard.create_fn
            if other := _duplicated(guard):
                check = partial(guard.inner_create_fn(), source_b=moved(other))
            copy = Guard(moved(guard.originating_source), check, user_stack=guard.user_stack)
            self._output.guards.add(copy, collect_debug_stack=False)

    def _passes(self, guard: Guard, ours: Any, theirs: Any, twins: dict[int, Any]) -> bool:
        """`twins` collects the other layer's object for each of ours, which must be the same by every path."""
        if _is_constant(ours):
            return type(ours) is type(theirs) and repr(ours) == repr(theirs)
        if ours is not theirs:
            is_on_form = _kind(guard) in _ON_FORM or self._are_both_own(guard)
            if not is_on_form or not (id(ours) in twins or self._are_alike(ours, theirs)):
                return False
        return twins.setdefault(id(ours), theirs) is theirs

    def _are_both_own(self, guard: Guard) -> bool:
        """Whether it says that two paths within the layer lead to one object."""
        return (other := _duplicated(guard)) is not None and is_from_source(other, self._root)

    def _are_alike(self, ours: Any, theirs: Any) -> bool:
        if type(ours) is not type(theirs) or _form(ours) != _form(theirs) or any(map(self._is_changed, (ours, theirs))):
            return False
        # Dynamo reads an object through the first path that led to it, and may leave no guard on a later one.
        return all(a is b or not self._is_known_elsewhere(a) for a, b in zip(_parts(ours), _parts(theirs), strict=True))

    def _is_changed(self, value: Any) -> bool:
        effects = self._output.side_effects
        return value in effects and effects.is_modified(effects[value])

    def _is_known_elsewhere(self, value: Any) -> bool:
        effects = self._output.side_effects
        return value in effects and not (effects[value].source and is_from_source(effects[value].source, self._root))


def _evaluator(output: Any) -> Callable[[Source], Any]:
    names, known = {"G": output.global_scope, "L": output.local_scope, **_get_closure_vars()}, dict[Source, Any]()
    return lambda source: source.get_value(names, {}, known)


def _kind(guard: Guard) -> str:
    return guard.inner_create_fn().__name__


def _duplicated(guard: Guard) -> Source | None:
    return getattr(guard.create_fn, "keywords", {}).get("source_b")


def _meaning(guard: Guard) -> Any:
    """Dynamo adds a guard with arguments anew at each use."""
    keywords = getattr(guard.create_fn, "keywords", {}).items()
    arguments = [(name, x if isinstance(x, (str, bool, Source)) else id(x)) for name, x in keywords]
    return guard.originating_source, guard.inner_create_fn(), *arguments, *getattr(guard.create_fn, "args", ())


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) in (tuple, torch.Size) else isinstance(value, _CONSTANTS)


def _form(value: Any) -> Any:
    if isinstance(value, (FunctionType, MethodType)):
        return getattr(value, "__code__", None), id(getattr(value, "__globals__", None))
    names = list(value) if isinstance(value, (dict, set, frozenset)) else []
    parts = [(type(each), isinstance(each, _CONTAINERS) and len(each)) for each in _parts(value)]
    length = len(value) if isinstance(value, Sized) and not isinstance(value, Tensor) else None
    return [each if _is_constant(each) else id(each) for each in names], list(_attributes(value)), parts, length


def _attributes(value: Any) -> dict[str, Any]:
    return {} if isinstance(value, Tensor) else getattr(value, "__dict__", {})


def _parts(value: Any) -> Iterator[Any]:
    yield from _attributes(value).values()
    yield from value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
