"""Handles logs, which are containers that grow with every call. Dynamo would recompile for each new length.

`history.append(x)` is run after the graph, so Dynamo never looks at the list. Any other use of a growing log ends the
graph.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from torch import Tensor
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    LazyVariableTracker,
    UnknownVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import VariableBuilder

from lowtide.capture.patches.deferred import defer
from lowtide.capture.patches.intercept import (
    Arguments,
    Keywords,
    Reach,
    end_graph,
    fallbacks,
    intercepts,
    notes,
    python_object,
    restart,
)

_CONTAINERS = (list, tuple, set, deque, dict, defaultdict, OrderedDict, itertools.count)
_ADDERS = {(list, "append"), (deque, "append"), (deque, "appendleft"), (set, "add")}
# A container counts as a log after growing this often in a row. Growing once may just be the first call's setup.
_GROWTHS_OF_A_LOG = 2


@dataclass
class _Deferring:
    containers: set[int] = field(default_factory=set)


@dataclass
class _Attempt:
    read: set[int] = field(default_factory=set)  # the containers that the frame turned out to look into


@dataclass
class _History:
    # By code and source: the length at the last compilation, and at how many in a row it had grown.
    lengths: dict[tuple[Any, str], tuple[int, int]] = field(default_factory=dict)
    last_found: Any = None  # the frames on either side of its graph break meet it under other sources


class _Adder(UnknownVariable):
    """A container's bound `append`."""

    def __init__(self, container: Any, name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.container, self.name = container, name


@intercepts(InstructionTranslatorBase, "_load_attr", Reach.BACKWARD)
def _load_adder(load: Any, tx: Any, name: str) -> None:
    container = tx.stack[-1]
    if _is_unseen(container) and (container.peek_type(), name) in _ADDERS and _can_defer(tx, container.peek_value()):
        install_guard(container.source.make_guard(GuardBuilder.TYPE_MATCH))
        tx.stack[-1] = _Adder(container, name, source=AttrSource(container.source, name))
    else:
        load(tx, name)


@intercepts(ConstDictVariable, "__contains__", Reach.BACKWARD)
def _contains(contains: Any, mapping: Any, key: Any) -> bool:
    """Answer `key in mapping` without making Dynamo inspect the value, which may be a log in a `defaultdict`."""
    is_name = type(python_object(key)) is str
    return (is_name and _is_unseen(mapping.maybe_getitem_const(key))) or contains(mapping, key)


def _is_unseen(variable: Any) -> bool:
    return type(variable) is LazyVariableTracker and not variable.is_realized()


def _can_defer(tx: Any, container: Any) -> bool:
    is_read = container in tx.output.side_effects or id(container) in notes(tx.speculation_log, _Attempt).read
    return not is_read and tx.output.current_tracer.parent is None


@intercepts(InstructionTranslatorBase, "call_function", Reach.BACKWARD)
def _call_adder(call: Any, tx: Any, callee: Any, args: Arguments, kwargs: Keywords) -> None:
    if type(callee) is not _Adder:
        call(tx, callee, args, kwargs)
    elif len(args) == 1 and not kwargs and _can_defer(tx, value := callee.container.original_value()):
        notes(tx.output, _Deferring).containers.add(id(value))
        defer(tx, _add, [UnknownVariable(source=callee.source), *args])
        tx.push(ConstantVariable.create(None))
    else:  # its arguments have looked into it
        tx.push(callee.container.realize().call_method(tx, callee.name, args, kwargs))


def _add(adder: Any, item: Any) -> None:
    adder(item)


@intercepts(VariableBuilder, "_wrap", Reach.BACKWARD)
def _wrap(wrap: Any, builder: Any, value: Any) -> VariableTracker:
    if type(value) not in _CONTAINERS:
        return wrap(builder, value)
    tx = builder.tx
    is_deferred, is_log = id(value) in notes(tx.output, _Deferring).containers, _is_log(builder, value)
    if tx.output.should_exit and (is_deferred or is_log):  # the frame only hands it on
        return UnknownVariable(source=builder.source)
    if is_log:
        end_graph("a container that changes with every call is used", "Use it last, or outside the compiled code.")
    if is_deferred:
        notes(tx.speculation_log, _Attempt).read.add(id(value))
        restart(tx, "a list is read after it is appended to")
    return wrap(builder, value)


def _is_log(builder: Any, value: Any) -> bool:
    if isinstance(value, itertools.count) or getattr(value, "maxlen", None) is not None:
        return True  # Dynamo guards on the first one's position, and cannot change the second
    history, key = notes(fallbacks(), _History), (builder.tx.output.root_tx.f_code, builder.source.name)
    last, growths = history.lengths.get(key, (len(value), 0))
    if value is history.last_found:
        growths = _GROWTHS_OF_A_LOG
    elif growths < _GROWTHS_OF_A_LOG and len(value) != last:
        growths = growths + 1 if len(value) > last and _is_record(value) and not _are_sizes(value) else 0
    history.lengths[key] = len(value), growths
    if growths == _GROWTHS_OF_A_LOG:
        history.last_found = value
    return growths == _GROWTHS_OF_A_LOG


def _are_sizes(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(item) is int for item in value)


def _is_record(value: Any) -> bool:
    """Whether `value` holds only scalars and strings.

    A growing list of mini-batches is not a log, and must recompile.
    """
    if is_dataclass(value) or isinstance(value, dict):
        return all(map(_is_record, (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()))
    if isinstance(value, list | tuple | set | deque):
        return all(map(_is_record, value))
    return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, int | float | str | None)
