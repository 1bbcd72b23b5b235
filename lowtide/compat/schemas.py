"""What an operator's schema and tags say about it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "Traits", "argument_names", "traits_of"]

aten = torch.ops.aten

OWN_NAMESPACES = ("aten", "prims", "lowtide", "inductor")
_declared_pure: set[OpOverload] = set()

# Views whose schemas do not say so.
_UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}


@dataclass(frozen=True)
class Traits:
    """`aliases_first`: its results share memory with what it writes, or else with its first argument."""

    aliases_first: bool = False
    written: tuple[tuple[int, str], ...] = ()  # position and name
    random: bool = False
    ordered: bool = False
    pointwise: bool = False

    @property
    def is_view(self) -> bool:
        return self.aliases_first and not self.written


@cache
def traits_of(target: Any) -> Traits:
    if isinstance(target, HigherOrderOperator):
        return Traits(ordered=True)  # its body may draw random numbers
    if not isinstance(target, OpOverload):
        return Traits()
    schema = target._schema
    arguments = enumerate(schema.arguments)
    written = tuple((index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write)
    returns_alias = any(each.alias_info for each in schema.returns)
    return Traits(
        aliases_first=returns_alias or target.overloadpacket in _UNDECLARED_VIEWS,
        written=written,
        random=torch.Tag.nondeterministic_seeded in target.tags,
        # A user's operator may draw or count without saying so, and one that returns nothing runs for its effect.
        ordered=(not schema.returns and not written)
        or (target.namespace not in OWN_NAMESPACES and target not in _declared_pure),
        pointwise=torch.Tag.pointwise in target.tags,
    )


def is_traced_whole(target: OpOverload) -> bool:
    """Whether a functional graph can hold it. TorchScript's builtins and composite ops never reach the tracer."""
    if not torch._C._dispatch_has_kernel(target.name()) or traits_of(target).written:
        return False
    return not target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def declare_purity(target: OpOverload, *, pure: bool) -> None:
    (_declared_pure.add if pure else _declared_pure.discard)(target)
    traits_of.cache_clear()


def schema_of(target: OpOverload) -> torch.FunctionSchema:
    return target._schema


def overload_of(op: Any) -> OpOverload | None:
    """The one overload that a `custom_op`, or an entry of `torch.ops`, stands for."""
    if isinstance(op, OpOverloadPacket) and len(overloads := op.overloads()) == 1:
        return getattr(op, overloads[0])
    op = op._opoverload if isinstance(op, torch.library.CustomOpDef) else op
    return op if isinstance(op, OpOverload) else None


def argument_names(target: OpOverload) -> list[str]:
    return [argument.name for argument in target._schema.arguments]


@cache
def shape_arguments(target: OpOverload) -> frozenset[str]:
    """The names of the arguments that are lists of sizes."""
    return frozenset(each.name for each in target._schema.arguments if _is_list_of_sizes(each.real_type))


@cache
def number_arguments(target: OpOverload) -> frozenset[str]:
    """The names of the arguments in which a Python number is an amount or a position, and not a dimension or a mode."""
    kinds = ("TensorType", "NumberType", "FloatType", "SymIntType")
    return frozenset(each.name for each in target._schema.arguments if _required(each.real_type).kind() in kinds)


def _is_list_of_sizes(kind: Any) -> bool:
    kind = _required(kind)
    return isinstance(kind, torch.ListType) and kind.getElementType().kind() == "SymIntType"


def _required(kind: Any) -> Any:
    return kind.getElementType() if isinstance(kind, torch.OptionalType) else kind


def gives_one_tensor(target: OpOverload) -> bool:
    return [each.type.kind() for each in target._schema.returns] == ["TensorType"]


def tensor_slots(target: OpOverload) -> tuple[list[str], list[bool]]:
    """The names of the arguments that take tensors, optional ones and lists included, and which results are such."""
    schema = target._schema
    names = [each.name for each in schema.arguments if _holds_tensors(each.type)]
    return names, [_holds_tensors(each.type) for each in schema.returns]


def _holds_tensors(kind: Any) -> bool:
    return isinstance(kind, torch.TensorType) or any(map(_holds_tensors, kind.containedTypes()))


def bind_arguments(target: OpOverload, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in target._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


@cache
def in_place_variant(target: OpOverload) -> OpOverload | None:
    """`add_.Tensor` for `add.Tensor`: the overload with the same arguments that writes to the first."""
    return _with_the_same_arguments(target, f"{target.overloadpacket.__name__}_")


@cache
def functional_variant(target: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor`."""
    return _with_the_same_arguments(target, target.overloadpacket.__name__.removesuffix("_"))


def _with_the_same_arguments(target: OpOverload, packet_name: str) -> OpOverload | None:
    packet = getattr(aten, packet_name, None) if target.namespace == "aten" else None
    wanted = [(each.name, str(each.type)) for each in target._schema.arguments]
    for name in packet.overloads() if packet else ():
        variant = getattr(packet, name)
        if [(each.name, str(each.type)) for each in variant._schema.arguments] == wanted:
            return variant
    return None


@cache
def out_variant(target: OpOverload) -> tuple[OpOverload, str] | None:
    """`add.out` and "out" for `add.Tensor`. Generated ones are left out: they compute elsewhere and copy."""
    wanted = [(each.name, str(each.type)) for each in target._schema.arguments]
    for name in target.overloadpacket.overloads() if target.namespace == "aten" else ():
        variant = getattr(target.overloadpacket, name)
        *arguments, last = variant._schema.arguments or [None]
        matches = last is not None and last.is_out and [(each.name, str(each.type)) for each in arguments] == wanted
        if matches and torch.Tag.generated not in variant.tags:
            return variant, last.name
    return None
