"""A custom op's entry in the op table. `lowtide.describe_op` explains the keywords."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from lowtide import registrations
from lowtide.compat.schemas import OWN_NAMESPACES, OpOverload, argument_names, overload_of, schema_of, tensor_slots
from lowtide.graph.ir import Op, Value, map_leaves
from lowtide.graph.ops.equations import Equation
from lowtide.graph.ops.record import Kind, OpInfo, Scratch
from lowtide.graph.ops.table import set_info
from lowtide.graph.sizes import Sizes, concrete, evaluate, is_symbolic

Amount = float | Callable[..., float]


def describe_op(
    op: Any,
    *,
    pure: bool,
    split: str | None = None,
    sums: str = "",
    linear: str | Sequence[str | Sequence[str]] = (),
    flops: Amount | None = None,
    scratch: Amount | None = None,
) -> None:
    target = overload_of(op)
    if target is None:
        raise TypeError(f"describe_op takes a custom op, one overload such as op.default, or a Function, not {op!r}")
    try:
        check_promises(pure, split, sums, linear)
        _check_schema(target, pure)
        record = OpInfo(
            Kind.OPAQUE if flops is None else Kind.HEAVY,
            pure=pure,
            linear=_positions(target, linear),
            split=None if split is None else Equation.parse(target, split, sums),
            flops=None if flops is None else _Formula.checked(target, "flops", flops),
            scratch=Scratch.NONE if scratch is None else _Formula.checked(target, "scratch", scratch),
            keeps_layouts=True,
        )
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot describe {target.name()}: {error}") from None
    set_info(target, record)
    definition = str(schema_of(target)), pure, split, sums, record.linear, flops, scratch
    registrations.note(f"op {target}", definition)


def check_promises(pure: bool, split: str | None, sums: str, linear: Any) -> None:
    if not isinstance(pure, bool):
        raise TypeError(f"pure is True or False, not {pure!r}")
    if not pure and (split is not None or linear):
        raise ValueError("split and linear need pure=True")
    if not isinstance(split, (str, type(None))) or not isinstance(sums, str):
        raise TypeError('split and sums are strings, such as split="mk, kn -> mn", sums="k"')
    if sums and split is None:
        raise ValueError("sums needs split")


def _check_schema(target: OpOverload, pure: bool) -> None:
    schema = schema_of(target)
    if target.namespace in OWN_NAMESPACES:
        raise ValueError("it is not a custom op")
    if any(each.alias_info for each in (*schema.arguments, *schema.returns)):
        raise ValueError("it writes to an argument or returns a view of one. Describe a form that returns new tensors")
    if pure and not schema.returns:
        raise ValueError("it returns nothing, so it runs for its effect and is not pure")
    if pure and torch.Tag.nondeterministic_seeded in target.tags:
        raise ValueError("it is tagged as drawing random numbers, so it is not pure")


def _positions(target: OpOverload, linear: Any) -> tuple[tuple[int, ...], ...]:
    tensors, _ = tensor_slots(target)
    groups = [_listed(group) for group in _listed(linear)]
    for name in (name for group in groups for name in group if name not in tensors):
        raise ValueError(f"linear names {name!r}, but its tensor arguments are {', '.join(tensors)}")
    return tuple(tuple(map(argument_names(target).index, group)) for group in groups)


def _listed(names: Any) -> Sequence[Any]:
    return names if isinstance(names, (list, tuple)) else [names]


@dataclass(frozen=True)
class _Formula:
    """A user's count of FLOPs or bytes, in the form that the op table keeps."""

    what: str
    amount: Amount

    @classmethod
    def checked(cls, target: OpOverload, what: str, amount: Amount) -> _Formula:
        if callable(amount):
            args, kwargs = _by_schema(target, dict.fromkeys(argument_names(target)))
            try:
                inspect.signature(amount).bind(*args, **kwargs)
            except TypeError:
                raise TypeError(f"{what} must take the op's arguments: {', '.join(argument_names(target))}") from None
        elif not _is_amount(amount):
            raise ValueError(f"{what} is a number that is not negative, or a function, not {amount!r}")
        return cls(what, amount)

    def __call__(self, op: Op, sizes: Sizes) -> int:
        if not callable(self.amount):
            return math.ceil(self.amount)
        args, kwargs = _by_schema(op.target, map_leaves(op.named, lambda leaf: _example(leaf, sizes)))
        try:
            amount = self.amount(*args, **kwargs)
        except Exception as error:
            raise ValueError(f"the {self.what} function of {op.name} raised {error!r}") from error
        if not _is_amount(amount):
            raise ValueError(f"the {self.what} function of {op.name} returned {amount!r}, which is not a count")
        return math.ceil(amount)


def _is_amount(amount: Any) -> bool:
    return isinstance(amount, Real) and not isinstance(amount, bool) and 0 <= float(amount) < math.inf


def _by_schema(target: OpOverload, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    arguments = schema_of(target).arguments
    keywords = {each.name: named[each.name] for each in arguments if each.kwarg_only}
    return [named[each.name] for each in arguments if not each.kwarg_only], keywords


def _example(leaf: Any, sizes: Sizes) -> Any:
    """A number that only the data will tell, as from `.item()`, becomes None."""
    if isinstance(leaf, Value):
        shape, stride = concrete(leaf.shape, sizes), concrete(leaf.stride, sizes)
        return leaf.dtype and torch.empty_strided(shape, stride, dtype=leaf.dtype, device="meta")
    return evaluate(leaf, sizes) if is_symbolic(leaf) else leaf
