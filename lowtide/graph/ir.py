"""The graph that every pass reads and writes: immutable, in SSA form, ATen ops in the order that they run.

A pass builds a new `Graph` and shares the ops that it leaves alone, so that many candidates are cheap. A `Value`
stands for one mathematical result: ops that replace others define the same `Value`, and its readers need no edit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lowtide.compat.schemas import OWN_NAMESPACES, OpOverload, Traits, argument_names, bind_arguments, traits_of
from lowtide.graph.cached import cached_property
from lowtide.graph.sizes import (
    Shape,
    Size,
    Sizes,
    concrete,
    dense_strides,
    evaluate,
    memory_order,
    product,
    same_size,
    text_of,
)


@dataclass(frozen=True)
class Origin:
    """Where in the user's program something comes from."""

    source: str = ""  # file:line
    code: str = ""
    module: str = ""
    backward: bool = False


NOWHERE = Origin()
_NESTS = (list, tuple, dict)


@dataclass(eq=False, repr=False)
class Value:
    """A tensor, or without a `dtype` a Python object such as the number that `.item()` gives."""

    name: str
    shape: Shape = ()
    stride: Shape = ()
    dtype: torch.dtype | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    origin: Origin = NOWHERE

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def is_floating(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def is_vector(self) -> bool:
        """Whether at most one of its dimensions is longer than 1, so a scalar counts."""
        return sum(size != 1 for size in self.shape) <= 1

    def nbytes(self, sizes: Sizes) -> int:
        size = self._bytes
        return size if type(size) is int else evaluate(size, sizes)

    @cached_property
    def _bytes(self) -> Size:
        return self.numel * self.dtype.itemsize if self.dtype else 0

    def layout(self, sizes: Sizes) -> tuple[int, ...]:
        return memory_order(concrete(self.stride, sizes))

    def is_dense(self, sizes: Sizes) -> bool:
        """Whether its elements fill their span of memory once each."""
        return self.has_strides(dense_strides(self.shape, self.layout(sizes)))

    def has_strides(self, strides: Shape) -> bool:
        return all(size == 1 or same_size(a, b) for size, a, b in zip(self.shape, self.stride, strides, strict=True))

    def like(self, **changes: Any) -> Value:
        """A distinct value of the same type, but for `changes`."""
        if changes:
            return replace(self, **changes)
        return Value(self.name, self.shape, self.stride, self.dtype, self.device, self.origin)

    def describe(self, sizes: Sizes | None = None) -> str:
        shape = self.shape if sizes is None else concrete(self.shape, sizes)
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"

    def __repr__(self) -> str:
        return self.name


class Intrinsic:
    """The target of an op that is lowtide's own, which the driver runs itself."""

    traits = Traits()

    def __str__(self) -> str:
        return type(self).__name__.lower()


@dataclass(eq=False, repr=False)
class Op:
    """One call. `results` has a `None` for each result that is absent; `unpacks` says that they come as a sequence."""

    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[Value | None, ...]
    unpacks: bool = False
    origin: Origin = NOWHERE
    # True inside the user's own `torch.utils.checkpoint`.
    checkpointed: bool = False
    # True if the driver is to run it, whatever the executor.
    interpreted: bool = False

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Value)))

    @cached_property
    def values(self) -> tuple[Value, ...]:
        return tuple(result for result in self.results if result is not None)

    @property
    def result(self) -> Value:
        return self.values[0]

    @cached_property
    def traits(self) -> Traits:
        return self.target.traits if isinstance(self.target, Intrinsic) else traits_of(self.target)

    @cached_property
    def named(self) -> dict[str, Any]:
        """Every argument by its name in the schema, defaults included."""
        if isinstance(self.target, OpOverload):
            return bind_arguments(self.target, self.args, self.kwargs)
        return dict(self.kwargs)

    @cached_property
    def is_view(self) -> bool:
        return self.traits.is_view

    @cached_property
    def writes(self) -> tuple[Value, ...]:
        """The operands that it changes in place."""
        passed = [self.args[index] if index < len(self.args) else self.kwargs.get(name)
                  for index, name in self.traits.written]  # fmt: skip
        return tuple(leaf for leaf in leaves(passed) if isinstance(leaf, Value))

    @cached_property
    def is_random(self) -> bool:
        # Attention and recurrent kernels are tagged as random even when they drop nothing.
        named = self.named if self.traits.random else {}
        return self.traits.random and named.get("dropout_p", named.get("dropout")) != 0

    @cached_property
    def is_ordered(self) -> bool:
        """Such ops are never dropped, repeated or swapped with each other."""
        return self.is_random or self.traits.ordered

    @cached_property
    def name(self) -> str:
        """A custom op's name includes its namespace, so that a user's `sum` is never taken for ATen's."""
        if isinstance(self.target, OpOverload):
            name, namespace = self.target.overloadpacket.__name__, self.target.namespace
            return name if namespace in OWN_NAMESPACES else f"{namespace}::{name}"
        return getattr(self.target, "__name__", None) or str(self.target)

    def but(self, **changes: Any) -> Op:
        fields = vars(self)  # `replace` takes three times as long, and a search makes this call 100,000 times
        return Op(**{name: fields[name] for name in self.__match_args__} | changes)

    def with_arguments(self, /, **changes: Any) -> Op:
        """The same call with some arguments, named as in the schema, changed."""
        positional = argument_names(self.target)[: len(self.args)]
        args = tuple(changes.pop(name, old) for name, old in zip(positional, self.args, strict=True))
        return self.but(args=args, kwargs={**self.kwargs, **changes})

    def reading(self, renamed: Mapping[Value, Value]) -> Op:
        if not any(operand in renamed for operand in self.operands):
            return self
        args, kwargs = substitute((self.args, self.kwargs), renamed)
        return self.but(args=args, kwargs=kwargs)

    def copied(self, renamed: dict[Value, Value]) -> Op:
        """The same call on renamed operands, with new results, which it adds to `renamed`."""
        op = self.reading(renamed)
        renamed.update({value: value.like() for value in self.values})
        return op.but(results=substitute(self.results, renamed))

    def __repr__(self) -> str:
        results = ", ".join(f"{value}: {value.describe()}" for value in self.values)
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"{results or '_'} = {self.target}({', '.join(arguments)})"


@dataclass(eq=False, repr=False)
class Stack:
    """Equal layers that a graph holds as one body. `lowtide.graph.layers` folds and unfolds them."""

    count: int
    # For each value of the body and each input that only the body reads, what it is in each layer.
    counterparts: dict[Value, tuple[Value, ...]] = field(default_factory=dict)
    # The values from outside that all layers read.
    shared: set[Value] = field(default_factory=set)
    # For each value of the body that the graph returns, each layer's position among the outputs.
    outputs: list[tuple[int, ...]] = field(default_factory=list)


@dataclass(frozen=True)
class Hosting:
    """The `inputs` that live on the host, and the positions of the `gradients` that go there.

    With `stashes`, each layer's input may wait there too.
    """

    inputs: tuple[Value, ...] = ()
    gradients: frozenset[int] = frozenset()
    stashes: bool = False

    def __bool__(self) -> bool:
        return bool(self.inputs or self.gradients or self.stashes)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """`sizes` are the values of the symbols that it is planned for. It is right for other values too."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Any, ...]
    sizes: Sizes = field(default_factory=dict)
    stacks: tuple[Stack, ...] = ()
    hosting: Hosting = Hosting()

    @cached_property
    def producer(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.values}

    @cached_property
    def users(self) -> dict[Value, list[Op]]:
        users = defaultdict(list)
        for op in self.ops:
            for operand in op.operands:
                users[operand].append(op)
        return users

    @cached_property
    def position(self) -> dict[Op, int]:
        return {op: index for index, op in enumerate(self.ops)}

    @cached_property
    def returned(self) -> tuple[Value, ...]:
        return tuple(leaf for leaf in leaves(self.outputs) if isinstance(leaf, Value))

    @cached_property
    def written(self) -> frozenset[Value]:
        """The roots that some op changes in place."""
        return frozenset(self.root(value) for op in self.ops for value in op.writes)

    def root(self, value: Value) -> Value:
        """The value that owns `value`'s memory, through views and in-place ops."""
        return self._roots.get(value, value)

    def base(self, value: Value) -> Value:
        """The value that `value` is a view of, or itself."""
        viewed = self._viewed
        while value in viewed:
            value = viewed[value]
        return value

    def nbytes(self, value: Value) -> int:
        return value.nbytes(self.sizes)

    def ancestors(self, values: Iterable[Value]) -> set[Op]:
        """The ops that `values` are computed by, directly or not."""
        found: set[Op] = set()
        pending = list(values)
        while pending:
            if (op := self.producer.get(pending.pop())) and op not in found:
                found.add(op)
                pending.extend(op.operands)
        return found

    @cached_property
    def structure(self) -> str:
        """Equal for graphs that differ only in the names and origins of their values."""
        number = {value: index for index, value in enumerate((*self.inputs, *self.producer))}
        types = [(value.shape, value.stride, value.dtype, value.device) for value in number]
        calls = [(op.target, op.args, op.kwargs) for op in self.ops]
        return repr(map_leaves((types, calls), lambda x: number[x] if isinstance(x, Value) else text_of(x)))

    def but(self, **changes: Any) -> Graph:
        changes |= {name: tuple(new) for name, new in changes.items() if name not in ("sizes", "hosting")}
        return replace(self, **changes)

    def replacing(self, replacements: Mapping[Op, Iterable[Op]]) -> Graph:
        return self.but(ops=[new for op in self.ops for new in replacements.get(op, (op,))])

    @cached_property
    def _viewed(self) -> dict[Value, Value]:
        return {value: op.args[0] for op in self.ops if op.is_view for value in op.values}

    @cached_property
    def _roots(self) -> dict[Value, Value]:
        roots: dict[Value, Value] = {}
        for op in self.ops:
            if op.traits.aliases_first:
                owner = op.writes[0] if op.writes else op.args[0]
                roots.update(dict.fromkeys(op.values, roots.get(owner, owner)))
        return roots

    def __repr__(self) -> str:
        lines = [f"graph({', '.join(f'{value}: {value.describe()}' for value in self.inputs)}):"]
        for op in self.ops:
            lines.append(repr(op))
            if body := getattr(op.target, "body", None):
                lines += ["    " + line for line in repr(body).splitlines()]
        return "\n    ".join([*lines, f"return {self.outputs}"])


def leaves(nest: Any) -> Iterator[Any]:
    found: list[Any] = []
    _collect((nest,), found)
    return iter(found)


def _collect(items: Iterable[Any], found: list[Any]) -> None:
    for item in items:
        if isinstance(item, _NESTS):
            _collect(item.values() if isinstance(item, dict) else item, found)
        else:
            found.append(item)


def map_leaves(nest: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(nest, (list, tuple)):
        items = [map_leaves(item, change) if isinstance(item, _NESTS) else change(item) for item in nest]
        return items if isinstance(nest, list) else tuple(items)
    if isinstance(nest, dict):
        return {key: map_leaves(item, change) for key, item in nest.items()}
    return change(nest)


def substitute(nest: Any, renamed: Mapping[Value, Any]) -> Any:
    return map_leaves(nest, lambda leaf: renamed.get(leaf, leaf) if isinstance(leaf, Value) else leaf)


def call(target: Any, *args: Any, result: Value, **kwargs: Any) -> Op:
    """An op with one result, whose type the caller knows."""
    return Op(target, args, kwargs, (result,), origin=result.origin)
