"""Keeps Python state consistent when it can be reached in more than one way.

Dynamo records a change on the variable that the code used, and applies it after the graph. Another variable for the
same namespace would still read the old value. That could be an object with the same `__dict__`, the dict itself or a
view of it, or an instance of a changed class. Between objects of one class, the change is copied across. In the other
cases the graph ends.
"""

from __future__ import annotations

import gc
import inspect
import itertools
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NoReturn

from torch._dynamo.guards import install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource, LocalSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, DeletedVariable, NewGlobalVariable, VariableTracker
from torch._dynamo.variables.base import AttributeMutationExisting
from torch._dynamo.variables.builder import VariableBuilder

from lowtide.capture.patches.intercept import Reach, end_graph, intercepts, notes, python_object

_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))


@dataclass
class _Namespaces:
    """A namespace is the id of a dict, or of a class."""

    # for each name, the variable that wrote it last
    writers: dict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    dicts: set[int] = field(default_factory=set)  # those that are traced as dicts
    viewed: set[int] = field(default_factory=set)
    is_stale: bool = False


@intercepts(SideEffects, "store_attr", Reach.BACKWARD)
def _store(store: Any, effects: Any, owner: Any, name: str, *args: Any, **kwargs: Any) -> None:
    output = effects.output_graph_weakref()
    if isinstance(owner.mutation_type, AttributeMutationExisting) and (spaces := _namespaces(output, owner)):
        known = notes(output, _Namespaces)
        if spaces[0] in known.dicts or spaces[0] in known.viewed:
            _end()
        if (last := known.writers[spaces[0]].get(name, owner)) is not owner:
            effects.store_attr_mutations.get(last, {}).pop(name, None)
        known.writers[spaces[0]][name] = owner
    store(effects, owner, name, *args, **kwargs)


@intercepts(SideEffects, "has_pending_mutation_of_attr", Reach.BACKWARD)
def _read(is_pending: Any, effects: Any, owner: Any, name: str, *args: Any, **kwargs: Any) -> bool:
    """Dynamo asks this before it reads any attribute."""
    output = effects.output_graph_weakref()
    is_open = output is not None and not output.should_exit and name not in effects.store_attr_mutations.get(owner, ())
    if is_open and (writer := _other_writer(output, _namespaces(output, owner), name)) is not None:
        if type(python_object(writer)) is not type(python_object(owner)) or isinstance(python_object(owner), type):
            notes(output, _Namespaces).is_stale = True
            _end()
        _take_over(effects, writer, owner, name)
    return is_pending(effects, owner, name, *args, **kwargs)


@intercepts(InstructionTranslatorBase, "push", Reach.BACKWARD)
def _push(push: Any, tx: Any, variable: Any) -> None:
    if notes(tx.output, _Namespaces).is_stale:  # for a class or a module, Dynamo answers a break with the real value
        _end()
    push(tx, variable)


@intercepts(InstructionTranslatorBase, "_load_attr", Reach.BACKWARD, mended_in=(2, 13))
def _read_class_attribute(load: Any, tx: Any, name: str) -> None:
    """torch 2.11 takes a class's numbers for constants, and does not notice when one has changed."""
    owner = tx.stack[-1]
    load(tx, name)
    kind, result = python_object(owner), tx.stack[-1]
    is_unguarded = isinstance(kind, type) and owner.source and type(result) is ConstantVariable and not result.source
    if is_unguarded and not tx.output.side_effects.has_pending_mutation_of_attr(owner.realize(), name):
        value = inspect.getattr_static(kind, name, None)
        if type(value) in (bool, int, float):
            tx.stack[-1] = VariableTracker.build(tx, value, AttrSource(owner.source, name))


def _take_over(effects: Any, writer: Any, owner: Any, name: str) -> None:
    value = effects.store_attr_mutations[writer][name]
    if isinstance(value, DeletedVariable) or not isinstance(owner.mutation_type, AttributeMutationExisting):
        _end()
    kinds = [effects.get_attr_mutation_kind(writer, name)] if hasattr(effects, "get_attr_mutation_kind") else []
    effects.store_attr(owner, name, value, *kinds)


@intercepts(InstructionTranslatorBase, "_load_global", Reach.BACKWARD)
def _read_global(load: Any, tx: Any, instruction: Any) -> None:
    if instruction.argval not in tx.symbolic_globals and _other_writer(
        tx.output, [id(tx.f_globals)], instruction.argval
    ):
        _end()
    load(tx, instruction)


def _other_writer(output: Any, spaces: list[int], name: str) -> Any:
    known, effects = notes(output, _Namespaces), output.side_effects
    for space in spaces:
        if space in known.dicts and _is_changed_dict(output, space):
            _end()
        writer = known.writers.get(space, {}).get(name)
        if writer is not None and name in effects.store_attr_mutations.get(writer, ()):
            return writer
    return None


@intercepts(VariableBuilder, "_wrap", Reach.BACKWARD)
def _wrap(wrap: Any, builder: Any, value: Any) -> VariableTracker:
    output = builder.tx.output
    # Dynamo itself follows a `__dict__` that the code takes from its object.
    if isinstance(value, (dict, *_VIEWS)) and not output.should_exit and not builder.source.name.endswith("__dict__"):
        known, is_view = notes(output, _Namespaces), isinstance(value, _VIEWS)
        space = id(gc.get_referents(value)[0] if is_view else value)
        if known.writers.get(space) or (is_view and _is_changed_dict(output, space)):
            _end()
        (known.viewed if is_view else known.dicts).add(space)
    return wrap(builder, value)


@intercepts(SideEffects, "mutation", Reach.BACKWARD)
def _change_dict(change: Any, effects: Any, variable: Any) -> None:
    viewed = notes(effects.output_graph_weakref(), _Namespaces).viewed
    if any(effects.id_to_variable.get(space) is variable for space in viewed):
        _end()
    change(effects, variable)


def _is_changed_dict(output: Any, space: int) -> bool:
    variable = output.side_effects.id_to_variable.get(space)
    return variable is not None and output.side_effects.is_modified(variable)


def _namespaces(output: Any, variable: Any) -> list[int]:
    """The namespace in which `variable`'s attributes are written, followed by the others that lookups search."""
    if type(variable) is NewGlobalVariable:
        return [id(output.global_scope)]
    value = python_object(variable)
    if isinstance(value, type):
        return list(map(id, value.__mro__))
    own = _dict_of(value)
    return [] if own is None else [id(own), *map(id, () if isinstance(value, ModuleType) else type(value).__mro__)]


def _dict_of(value: Any) -> dict[str, Any] | None:
    with suppress(AttributeError, ReferenceError):
        is_proxy = type(value).__module__ == "weakref"
        return value.__dict__ if is_proxy else object.__getattribute__(value, "__dict__")
    return None


@intercepts(OutputGraph, "compile_subgraph", Reach.BACKWARD)
def _guard_sharing_of_arguments(finish: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    """Guard on which arguments share their state, because that may differ in the next call."""
    effects = output.side_effects
    tracked = [(value, effects.id_to_variable.get(id(value))) for value in effects.keepalive]
    arguments = [(value, variable) for value, variable in tracked if _is_argument(variable)]
    for (a, first), (b, second) in itertools.combinations(arguments, 2):
        if type(a) is type(b) and (effects.is_modified(first) or effects.is_modified(second)):
            path, shared = ("", False) if _dict_of(a) is None else (".__dict__", _dict_of(a) is _dict_of(b))
            _guard_identity(first.source, second.source, path, "is" if shared else "is not")
    return finish(output, *args, **kwargs)


def _is_argument(variable: Any) -> bool:
    source = None if variable is None or variable.is_tensor() else variable.source
    if isinstance(base := getattr(source, "base", None), LocalSource) and base.local_name in ("args", "kwargs"):
        return True
    return type(source) is LocalSource


def _guard_identity(first: Any, second: Any, path: str, relation: str) -> None:
    def same_sharing(builder: Any, guard: Any) -> None:
        code = [f"{builder.arg_ref(first.name)}{path} {relation} {builder.arg_ref(second.name)}{path}"]
        builder.add_python_lambda_leaf_guard_to_root(code, code)

    install_guard(first.make_guard(same_sharing))


def _end() -> NoReturn:
    end_graph("state is changed under one name and used under another", "Reach it by one name in the compiled code.")
