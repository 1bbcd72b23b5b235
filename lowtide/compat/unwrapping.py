"""Tensor subclasses at a graph's edge. The caller and autograd see them, and the graph has the plain tensors inside."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd import graph_capture_wrappers
from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchAutograd
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta
from torch._functorch._aot_autograd.subclass_utils import (
    create_subclass_meta,
    unwrap_tensor_subclasses,
    wrap_tensor_subclasses,
)
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

if TYPE_CHECKING:
    from lowtide.compat.aot import Returns


class Plain:
    """A graph whose inputs and returns are the caller's own."""

    def of_graph(self, returns: Returns) -> Returns:
        return returns

    def owners(self, positions: Sequence[int]) -> list[int]:
        """The caller's inputs that the graph's inputs at `positions` are part of."""
        return list(positions)

    def within(self, indices: Sequence[int]) -> list[int]:
        """The other way round."""
        return list(indices)

    def wrappers_of(self, inputs: Iterable[int], outputs: Iterable[int]) -> tuple[set[int], set[int]]:
        """The caller's inputs and outputs that may be subclasses around these of the graph's."""
        return set(), set()

    def outputs(self, results: list[Any]) -> list[Any]:
        return results

    def tangents(self, given: Sequence[Any]) -> list[Any]:
        return list(map(_arrived, given))

    def places(self, index: int) -> Sequence[int]:
        """Where the parts of an input's gradient are among backward's results."""
        return (index,)

    def gradient(self, index: int, results: Mapping[int, Any] | Sequence[Any]) -> Any:
        return results[index]

    def gradients(self, results: Sequence[Any]) -> Sequence[Any]:
        return results


class Unwrapped(Plain):
    """It changes `module` so that a gradient's first part is at the position of its input's first part.

    Objects such as a DTensor's mesh leave the module's results, and are kept here. Dynamo guards on them.
    """

    def __init__(self, module: fx.GraphModule, metadata: Any, gradients: Sequence[Any] | None) -> None:
        self._tangents, self._gradients = metadata.subclass_tangent_meta, gradients or []
        self._starts, self._outputs = _starts(metadata.subclass_inp_meta), metadata.subclass_fw_graph_out_meta
        self._owner = [index for index, span in enumerate(_spans(self._starts)) for _ in span]
        self._returned = _starts(self._outputs)
        for meta in (meta for meta in self._gradients if isinstance(meta, SubclassCreationMeta)):
            meta.make_runtime_safe()
        output, count = module.graph.output_node(), self._returned[-1]
        results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        self._objects = {at: _real(each.meta["val"]) for at, each in enumerate(results) if _is_object(each)}
        results = [None if at in self._objects else each for at, each in enumerate(results)]
        aligned: list[Any] = [None] * (self._starts[-1] if self._gradients else 0)
        self._places: list[dict[int, int]] = []  # from a part's traced position to its present one
        for index, span in enumerate(_spans(_starts(self._gradients))):
            aligned[self._starts[index]] = results[count + span[0]]
            others = [at for at in span[1:] if count + at not in self._objects]
            self._places.append({span[0]: self._starts[index]} | {at: len(aligned) + n for n, at in enumerate(others)})
            aligned += (results[count + at] for at in others)
        output.args = ([*results[:count], *aligned],)
        module.graph.set_codegen(fx.graph.CodeGen())  # the old one would nest the results as they were traced
        for tangent in filter(_is_object, module.graph.find_nodes(op="placeholder")[self._starts[-1] :]):
            module.graph.erase_node(tangent)
        module.recompile()

    def of_graph(self, returns: Returns) -> Returns:
        at = self._returned
        pairs = zip(returns.with_tangent, self._tangents, strict=True)
        # A tangent's parts stand for the first part of its output, which is the one that has a size to judge it by.
        with_tangent = tuple(at[index] for index, meta in pairs for _ in range(_tensors_in(meta)))
        users = range(at[returns.users.start], at[returns.users.stop])
        return replace(returns, count=at[-1], with_tangent=with_tangent, users=users)

    def owners(self, positions: Sequence[int]) -> list[int]:
        return [self._owner[position] for position in positions]

    def within(self, indices: Sequence[int]) -> list[int]:
        return [at for index in indices for at in range(self._starts[index], self._starts[index + 1])]

    def wrappers_of(self, inputs: Iterable[int], outputs: Iterable[int]) -> tuple[set[int], set[int]]:
        return set(self.owners(list(inputs))), {bisect(self._returned, at) - 1 for at in outputs}

    def outputs(self, results: list[Any]) -> list[Any]:
        parts = [self._objects.get(at, result) for at, result in enumerate(results)]
        metas = self._outputs
        return list(
            wrap_tensor_subclasses(parts, subclass_metas=metas, included_subclass_symints=True, is_runtime=True)
        )

    def tangents(self, given: Sequence[Any]) -> list[Any]:
        parts: list[Any] = []
        for tangent, meta in zip(given, self._tangents, strict=True):
            if tangent is None or not isinstance(meta, SubclassCreationMeta):
                parts += [_arrived(tangent)] * _tensors_in(meta)
            else:  # torch redistributes it, if it is not placed as the trace assumed
                parts += (
                    x for x in AOTDispatchAutograd.process_runtime_tangent(tangent, meta)[1] if torch.is_tensor(x)
                )
        return parts

    def places(self, index: int) -> Sequence[int]:
        return tuple(self._places[index].values())

    def gradient(self, index: int, results: Mapping[int, Any] | Sequence[Any]) -> Any:
        meta, first = self._gradients[index], results[self._starts[index]]
        if first is None or not isinstance(meta, SubclassCreationMeta):
            return first
        start, end = meta.flat_tensor_start_idx, meta.flat_tensor_start_idx + meta.arg_count
        parts: list[Any] = [None] * start  # torch looks for them at their traced positions
        for at in range(start, end):
            place = self._places[index].get(at)
            parts.append(self._objects[self._returned[-1] + at] if place is None else results[place])
        return meta.creation_fn(parts, is_runtime=True)

    def gradients(self, results: Sequence[Any]) -> Sequence[Any]:
        return [self.gradient(index, results) for index in range(len(self._gradients))]


@contextmanager
def noting_traced_parts() -> Iterator[list[Any]]:
    """Gives a list that gets one item: the layout of forward's returns, as the trace takes them apart.

    torch has it from an earlier pass, where a size that the trace finds constant may still count as a part.
    """
    layouts: list[Any] = []

    def unwrap(values: list[Any], *args: Any, **kwargs: Any) -> Any:
        if get_proxy_mode() and not layouts:  # the gradients come second
            layouts.append(create_subclass_meta(values))
        return unwrap_tensor_subclasses(values, *args, **kwargs)

    with mock.patch.object(graph_capture_wrappers, "unwrap_tensor_subclasses", unwrap):
        yield layouts


def is_wrapper(value: Any) -> bool:
    return is_traceable_wrapper_subclass(value)


def plain_tensors_in(tensor: Tensor) -> Iterator[Tensor]:
    if not is_traceable_wrapper_subclass(tensor):
        yield tensor
        return
    for part in (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]):
        if isinstance(part, Tensor):
            yield from plain_tensors_in(part)


def _arrived(tangent: Any) -> Any:
    """The result of a collective may still be on its way."""
    return tangent.trigger_wait() if hasattr(type(tangent), "trigger_wait") else tangent


def _starts(metas: Sequence[Any]) -> list[int]:
    """Where each one's parts begin, and where the last one's end."""
    return [0, *accumulate(getattr(meta, "arg_count", 1) for meta in metas)]


def _spans(starts: Sequence[int]) -> Iterator[range]:
    return map(range, starts, starts[1:])


def _tensors_in(meta: Any) -> int:
    if isinstance(meta, SubclassCreationMeta):
        return sum(map(_tensors_in, meta.attrs.values()))
    return int(hasattr(meta, "unwrapped_idx"))


def _is_object(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value is not None and not isinstance(value, (Tensor, int, float, *torch.types.py_sym_types))


def _real(value: Any) -> Any:
    return getattr(value, "real_obj", value)
