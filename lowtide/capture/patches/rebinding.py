"""Turns `state["m"] = new` into a write to the old buffer.

As written, the graph would return a second tensor while the caller still holds the first. The write is legal if nobody
else can see the old buffer. This module checks the graph and its frame, once. Other holders are counted before every
run. If there are any, they keep the old tensor and the graph writes to a copy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch._dynamo.source import AttrSource, DictGetItemSource, GetItemSource
from torch._dynamo.variables import ConstDictVariable, ListVariable, TensorVariable, UserDefinedObjectVariable
from torch._subclasses import FakeTensor

from lowtide.capture.patches import ownership
from lowtide.capture.patches.inputs import load_through, refuse_reuse, same_layout
from lowtide.capture.patches.intercept import python_object
from lowtide.compat.dynamo_graphs import note_replacing, storage_of


@dataclass
class _Slot:
    """A place in a dict, list or object that held `old` before the frame and holds `new` after it."""

    container: Any
    key: Any
    old: Any
    new: Any


def rebind_in_place(tx: Any, results: list[Any], read_afterwards: set[Any]) -> list[Any]:
    tensors = [_value(result) for result in results if isinstance(result, TensorVariable)]
    if any(tensor.requires_grad for tensor in tensors):
        return results  # a later backward may need the old values
    inputs = [arg.fake_tensor for arg in tx.output.graphargs if arg.is_tensor and arg.fake_tensor is not None]
    holders = Counter(map(storage_of, tensors + inputs))
    position = {result.as_proxy().node: index for index, result in enumerate(results)}
    results = list(results)
    for slot in _rebound_slots(tx.output.side_effects):
        old, new = slot.old.as_proxy().node, slot.new.as_proxy().node
        if new not in position or old.op != "placeholder" or not same_layout(_value(slot.old), _value(slot.new)):
            continue
        if slot.old.source in read_afterwards or holders[storage_of(_value(slot.old))] > 1:
            refuse_reuse(new, "the old tensor is still in use after the step", "keep a clone() of it instead")
        elif _value(slot.old)._version:
            refuse_reuse(new, "the old tensor is also changed in place", "write the whole update in place")
        elif holders[storage_of(_value(slot.new))] == 1 and _is_plain(old.meta["grapharg"].example):
            slot.old.call_method(tx, "copy_", [slot.new], {})
            results[position.pop(new)] = slot.old
            load_through(old, ownership.take, slot.container, slot.key)
    for _, _, old, new in changed_entries(tx.output.side_effects):
        held_a_tensor = _is_traced_tensor(old) or isinstance(python_object(old), Tensor)
        if held_a_tensor and _is_traced_tensor(new) and new.as_proxy().node in position:
            note_replacing(new.as_proxy().node)
    return results


def _rebound_slots(effects: Any) -> Iterator[_Slot]:
    for container, _, old, new in changed_entries(effects):
        if _is_traced_tensor(old) and _is_traced_tensor(new) and (place := _place(old.source, container.source)):
            yield _Slot(*place, old.unwrap(), new.unwrap())


def changed_entries(effects: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Each container that the frame changes, with an entry's key and its variables before and after the frame."""
    for real in effects.keepalive:
        container = effects.id_to_variable.get(id(real))
        if container is None or container.source is None or not effects.is_modified(container):
            continue
        if isinstance(container, ConstDictVariable):
            for key, new in container.items.items():
                yield container, python_object(key.vt), container.original_items.get(key.vt), new
        elif isinstance(container, ListVariable):
            for index, (old, new) in enumerate(zip(real, container.items, strict=False)):
                yield container, index, effects.id_to_variable.get(id(old)), new
        elif isinstance(container, UserDefinedObjectVariable) and hasattr(real, "__dict__"):
            for name, new in effects.store_attr_mutations.get(container, {}).items():
                yield container, name, effects.id_to_variable.get(id(vars(real).get(name))), new


def _place(source: Any, container: Any) -> tuple[Any, Any] | None:
    """The source of the dict or list that `source` indexes, and the index, if that is `container` or its `__dict__`."""
    attributes = AttrSource(container, "__dict__")
    if isinstance(source, DictGetItemSource | GetItemSource) and source.base in (container, attributes):
        return source.base, source.index
    if type(source) is AttrSource and source.base == container:
        return attributes, source.member
    return None


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, FakeTensor) and not tensor.requires_grad


def _is_traced_tensor(variable: Any) -> bool:
    return variable is not None and variable.is_realized() and type(variable.unwrap()) is TensorVariable


def _value(variable: Any) -> Tensor:
    return variable.as_proxy().node.meta["example_value"]
