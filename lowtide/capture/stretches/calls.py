"""Which calls of ATen's ops can wait, what they will give, and how they are written as Python."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowtide.capture.scalars import takes_changing_numbers
from lowtide.capture.stand_ins import FOREACH_METHODS
from lowtide.compat.dataless import in_new_fake_mode
from lowtide.compat.dispatch import OpOverload, named_arguments, tree_leaves, tree_map
from lowtide.compat.dynamo_graphs import storage_of
from lowtide.compat.schemas import traits_of
from lowtide.compat.subclass import as_on_a_new_thread
from lowtide.compat.unfilled import Layout, layout_of
from lowtide.graph.ops import Kind, info_of

_FOREACH = "_foreach_"
_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool)  # integers can index and divide
_UNFORESEEN = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_COPIES = (torch.ops.aten.copy_, torch.ops.aten._to_copy)
_MOST_KNOWN = 1 << 16


class Result(NamedTuple):
    """It is the operand at position `same`, or else a view of the first operand, or else a new tensor."""

    same: int | None
    is_view: bool
    layout: Layout


class Results(NamedTuple):
    each: tuple[Result, ...]
    container: type | None  # if the op does not return a single tensor


_known: dict[Any, Results | None] = {}


class Call:
    """`text` has a `{}` for each of `operands`: the tensors, and the numbers that may change between steps."""

    def __init__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.operands: list[Any] = []
        self.tensors: list[Tensor] = []
        texts = []
        for name, argument in named_arguments(op, args, kwargs).items():
            text = self._text(argument, name)
            texts.append(f"{name}={text}" if name in kwargs else text)
        has_numbers = len(self.operands) > len(self.tensors)
        self.text = f"{_spelling(op, has_numbers)}, {', '.join(texts)}"
        self.layouts = tuple(map(layout_of, self.tensors)) if all(map(_is_plain, self.tensors)) else None

    def _text(self, argument: Any, name: str) -> str:
        if isinstance(argument, Tensor):
            self.tensors.append(argument)
            self.operands.append(argument)
            return "{}"
        if isinstance(argument, list | tuple):
            return f"[{', '.join([self._text(each, name) for each in argument])}]"
        if type(argument) is float and not math.isfinite(argument):
            return f"float('{argument}')"
        if type(argument) in (int, float) and self._may_change(argument, name):
            self.operands.append(float(argument))
            return "{}"
        return repr(argument)

    def _may_change(self, number: float, name: str) -> bool:
        if name == "exponent" and float(2 * number).is_integer():  # squares and roots have kernels of their own
            return False
        return bool(self.tensors) and self.tensors[0].is_floating_point() and _takes_numbers(self.op)

    def results(self) -> Results | None:
        """None if it must run now: it may raise for its data, autograd records it, or nothing is known of it."""
        if not self.layouts or (torch.is_grad_enabled() and any(each.requires_grad for each in self.tensors)):
            return None
        key = self.op, self.text, self.layouts, torch.get_default_dtype()
        if key not in _known:
            if len(_known) > _MOST_KNOWN:
                _known.clear()
            _known[key] = self._results_on_fakes()
        return _known[key]

    def _results_on_fakes(self) -> Results | None:
        try:
            with as_on_a_new_thread(), in_new_fake_mode():
                args, kwargs = tree_map(_fake, (self.args, self.kwargs))
                operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
                before = list(map(layout_of, operands))
                returned = self.op(*args, **kwargs)
            tensors = [] if returned is None else tree_leaves(returned)
            results = tuple(_result(tensor, operands) for tensor in tensors)
        except Exception:  # the real call raises what eager raises
            return None
        layouts = [*before, *(result.layout for result in results)]
        changes_type = any(result.is_view and result.layout.dtype is not before[0].dtype for result in results)
        moves = len({each.device for each in layouts if each.shape or each.device.type != "cpu"}) > 1
        moves |= self.op.overloadpacket in _COPIES and len({each.device for each in layouts}) > 1
        if (
            moves
            or changes_type
            or any(each.dtype not in _TYPES for each in layouts)
            or before != list(map(layout_of, operands))
        ):
            return None
        return Results(results, None if isinstance(returned, Tensor) else type(returned))


@cache
def can_wait(op: OpOverload) -> bool:
    info, traits, name = info_of(op), traits_of(op), op.overloadpacket.__name__
    if op.namespace != "aten" or traits.random or info.checks_values or info.reads_storage or _UNFORESEEN & {*op.tags}:
        return False
    return (
        traits_of(op).is_view
        or info.can_wait
        or info.kind is Kind.PRODUCT
        or name in ("dot", "mv")
        or name.startswith(_FOREACH)
    )


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype in _TYPES and tensor.numel() > 0 and not (tensor.is_meta or tensor.is_neg())


def _fake(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return torch.empty_strided(argument.shape, argument.stride(), dtype=argument.dtype, device=argument.device)


def _result(tensor: Tensor, operands: list[Tensor]) -> Result:
    same = next((index for index, operand in enumerate(operands) if operand is tensor), None)
    return Result(same, storage_of(tensor) == storage_of(operands[0]), layout_of(tensor))


@cache
def _takes_numbers(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__.removeprefix(_FOREACH).removesuffix("_")
    return takes_changing_numbers(FOREACH_METHODS.get(name, name))


@cache
def _spelling(op: OpOverload, has_numbers: bool) -> str:
    """A number becomes a tensor, and a foreach call is unrolled, only under the name that users write."""
    name = op.overloadpacket.__name__
    if name.startswith(_FOREACH):
        return f"torch.{name}"
    if not has_numbers:
        return f"torch.ops.{op}"
    return f"torch.Tensor.{name}" if name.endswith("_") else f"torch.{name}"
