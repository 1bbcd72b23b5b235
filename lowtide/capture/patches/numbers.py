"""Which Python numbers become inputs of the graph instead of constants in it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import nn
from torch._dynamo.pgo import FrameStateSizeEntry, process_automatic_dynamic
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import SymNodeVariable, VariableTracker
from torch._dynamo.variables import builder as builders
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.optim import Optimizer

from lowtide.capture.patches.intercept import Reach, fallbacks, intercepts, notes, python_object
from lowtide.capture.patches.rebinding import changed_entries
from lowtide.patching import declare


@dataclass
class _Numbers:
    optimizers: set[str] = field(default_factory=set)  # by the name of their source
    rates: str | None = None  # the same for a `Rates`
    counters: dict[int, Any] = field(default_factory=dict)  # the first symbol seen with each value


@dataclass
class _Counters:
    names: set[str] = field(default_factory=set)  # of the attributes in which traced code has changed an integer


@dataclass
class _Assigned:
    names: set[str] = field(default_factory=set)  # the keys and attributes under which a step has stored a number


@dataclass
class Rates:
    """Floats that are inputs of the graph from its first compilation on."""

    values: list[float]


def note_assigned_numbers(effects: Any) -> None:
    for _, key, old, new in changed_entries(effects):
        if isinstance(key, str) and new is not old and new.is_realized() and _is_number(new.unwrap()):
            notes(fallbacks(), _Assigned).names.add(key)


def _is_number(variable: Any) -> bool:
    return isinstance(variable, SymNodeVariable) or type(python_object(variable)) in (int, float)


@intercepts(VariableBuilder, "wrap_user_defined")
def _remember_optimizer(wrap: Any, builder: Any, value: Any) -> VariableTracker:
    variable = wrap(builder, value)
    if isinstance(python_object(variable), Optimizer):
        notes(builder.tx.output, _Numbers).optimizers.add(builder.source.name)
    elif type(value) is Rates:
        notes(builder.tx.output, _Numbers).rates = builder.source.name
    return variable


@intercepts(builders, "is_int_specialization_case")
def _global_counters_may_vary(is_constant: Any, value: int, source: Any) -> bool:
    # Dynamo treats every integer that is reached through a global as a constant. A step counter would recompile
    # forever.
    kind = source.guard_source
    in_module = kind.is_specialized_nn_module() or kind.is_unspecialized_nn_module()
    return is_constant(value, source) and (kind.is_local() or in_module or "__defaults__" in source.name)


@intercepts(SideEffects, "store_attr", Reach.BACKWARD)
def _note_counter(store: Any, effects: Any, owner: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    holder, new = python_object(owner), python_object(value)
    if isinstance(holder, nn.Module | ModuleType) and type(new) is int and vars(holder).get(name, new) != new:
        notes(fallbacks(), _Counters).names.add(name)
    store(effects, owner, name, value, *args, **kwargs)


@contextmanager
def _finding_wrap_literal_by_name() -> Iterator[None]:
    """Dynamo keeps the method in a table from its first compilation on, where the wrappers below would be missed."""
    usual = VariableBuilder.wrap_literal
    tables = map(VariableBuilder._type_dispatch_impl, (False, True))
    entries = [(table, kind) for table in tables for kind, handler in table.items() if handler is usual]
    for table, kind in entries:
        table[kind] = lambda builder, value: builder.wrap_literal(value)
    yield
    for table, kind in entries:
        table[kind] = usual


declare("VariableBuilder._type_dispatch for numbers", _finding_wrap_literal_by_name)


@intercepts(VariableBuilder, "wrap_literal", Reach.BACKWARD)
def _wrap_counter(wrap: Any, builder: Any, value: Any) -> VariableTracker:
    """Make an integer attribute an input if traced code changes it. Dynamo treats a module's integers as constants."""
    names = notes(fallbacks(), _Counters).names
    if names and type(value) is int and re.findall(r"\w+", builder.source.name)[-1] in names:
        return builder.wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
    return wrap(builder, value)


@intercepts(VariableBuilder, "wrap_literal")
def _wrap_literal(wrap: Any, builder: Any, value: Any) -> VariableTracker:
    if type(value) not in (int, float) or not math.isfinite(value) or not _will_change(builder):
        return wrap(builder, value)
    if type(value) is float:
        for seen in (value, -value - 1):  # Dynamo makes a float an input once it has seen two values
            process_automatic_dynamic(builder.tx, builder.source.name, FrameStateSizeEntry.make_scalar(seen))  # type: ignore[arg-type]
        return builder.wrap_symfloat(value)
    counter = builder.wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
    if isinstance(counter, SymNodeVariable):
        # Guarding that equal counters stay equal lets all parameters share one bias correction.
        first = notes(builder.tx.output, _Numbers).counters.setdefault(value, counter.sym_num)
        bool(counter.sym_num == first)
    return counter


def _will_change(builder: Any) -> bool:
    """Is this a rate, or a number that an optimizer keeps? Waiting to see it change would cost a compilation."""
    name, numbers = builder.source.name, notes(builder.tx.output, _Numbers)
    if numbers.rates and name.startswith(numbers.rates):
        return True
    key, assigned = re.findall(r"\w+", name)[-1], notes(fallbacks(), _Assigned).names
    owners = [optimizer for optimizer in numbers.optimizers if optimizer in name]
    return any(f"{owner}.state" in name or key in assigned or _is_rate(name, owner) for owner in owners)


def _is_rate(name: str, optimizer: str) -> bool:
    return f"{optimizer}.param_groups" in name and name.endswith("['lr']")
