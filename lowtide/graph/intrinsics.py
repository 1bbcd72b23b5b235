"""The ops that lowtide adds to ATen's."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import sympy

from lowtide.compat.schemas import Traits
from lowtide.graph.ir import Graph, Intrinsic, Op, Value
from lowtide.graph.sizes import Size, Sizes, evaluate

# The length of the shard that a loop's body is working on.
ROWS = sympy.Symbol("rows", integer=True, positive=True)
# The same for a loop over the parts of a batch, whose body may have loops of its own.
PART = sympy.Symbol("part", integer=True, positive=True)
# The rows that a loop does not skip are copied together. Those shards have at most this share of the planned rows,
# which leaves room for the copies.
GATHERED_SHARE = 0.8


class Cut(Intrinsic):
    """Where forward ends and backward begins. It takes the forward's outputs and gives their gradients.

    What is defined before it and read after it is saved for backward. Its keyword `eager_reads` is an `EagerReads`,
    and `surroundings` are `Surroundings`.
    """

    traits = Traits(ordered=True)


class Fence(Intrinsic):
    """Ends a generated segment, since Inductor undoes an order that it can see through."""


class Turn(Fence):
    """The fence between forward and backward in a graph that runs both."""


CUT, FENCE = Cut(), Fence()


def fence() -> Op:
    return Op(FENCE, (), {}, ())


def is_fence(op: Op) -> bool:
    return isinstance(op.target, Fence)


def cut_of(graph: Graph) -> Op | None:
    return next((op for op in graph.ops if op.target is CUT), None)


@dataclass(frozen=True, eq=False)
class EagerReads:
    """The caller's tensors that eager's backward reads, by their positions among a graph's inputs and outputs.

    `inputs` and `outputs` are saved, for the tangents given. `indirect` inputs are read again by the user's
    checkpoint, or are saved as a copy for each sample of a batch.
    """

    inputs: Mapping[int, frozenset[int]]
    outputs: Mapping[int, frozenset[int]]
    indirect: frozenset[int]

    def for_tangents(self, present: Collection[int]) -> EagerReads:
        inputs, outputs = (
            {position: tangents for position, tangents in saved.items() if not tangents.isdisjoint(present)}
            for saved in (self.inputs, self.outputs)
        )
        return EagerReads(inputs, outputs, self.indirect)


def eager_reads_of(cut: Op) -> EagerReads | None:
    return cut.kwargs.get("eager_reads")


@dataclass(frozen=True)
class Surroundings:
    """What happens around a graph that changes which plan is best.

    It runs `calls` times before the first backward. With `drops_gradients`, each gradient is freed once it is finished:
    by a hook, or because it goes into an existing one. The caller lets go of the outputs at `dropped` before backward.
    The inputs at `lent` keep their values for backward at no cost, even if the caller changes them.
    """

    calls: int = 1
    drops_gradients: bool = False
    dropped: frozenset[int] = frozenset()
    lent: frozenset[int] = frozenset()


ALONE = Surroundings()


def surroundings_of(graph: Graph) -> Surroundings:
    cut = cut_of(graph)
    return cut.kwargs.get("surroundings", ALONE) if cut else ALONE


def passed_along(graph: Graph) -> dict[Value, Value]:
    """If the graph is one layer of many, its input for each output that the next layer will take in that place."""
    cut = cut_of(graph)
    if cut is None or surroundings_of(graph).calls == 1:
        return {}
    inputs = {(value.shape, value.dtype): value for value in reversed(graph.inputs) if value.is_floating}
    return {graph.root(x): inputs[x.shape, x.dtype] for x in cut.operands if (x.shape, x.dtype) in inputs}


def is_shared_copy(graph: Graph, value: Value) -> bool:
    """Whether it is a copy of a mask or of indices that forward makes for backward, and that calls can share."""
    maker = graph.producer.get(value)
    is_copy = maker is not None and maker.name == "clone" and maker.interpreted and maker.args[0] in graph.inputs
    return is_copy and not value.is_floating and value not in graph.written


class Accumulate(Intrinsic):
    """Hands a gradient to its leaf's `AccumulateGrad` node, which adds it into `.grad` under its lock."""

    traits = Traits(ordered=True)


class Deliver(Intrinsic):
    """Pauses backward, and gives its operands to autograd as the outputs at its keyword `positions`."""

    traits = Traits(ordered=True)


class Settle(Intrinsic):
    """Gives its operand as the writes before it have left it."""

    traits = Traits(aliases_first=True, written=((0, "self"),))


ACCUMULATE, DELIVER, SETTLE = Accumulate(), Deliver(), Settle()


@dataclass(frozen=True)
class Collective(Intrinsic):
    """One of torch's functional collectives, and the wait for it. No pass sees a tensor that is still on its way."""

    op: Any
    traits = Traits(ordered=True)

    def __str__(self) -> str:
        return self.op.overloadpacket.__name__


@dataclass(frozen=True, eq=False)
class Constant(Intrinsic):
    """A tensor that was captured with the graph. It outlives every run."""

    tensor: Any


@dataclass(frozen=True)
class LoopResult:
    """A tensor that a loop fills along `dim`, or else an accumulator that starts at `start`.

    `over` is the position of an operand whose memory it takes, a shard at a time.
    """

    dim: int | None = None
    start: float | bool = 0
    over: int | None = None


@dataclass(frozen=True, eq=False)
class Loop(Intrinsic):
    """Runs `body` over `extent` rows, at most `rows` at a time.

    The body takes the op's operands, each cut along its entry in `dims` or whole, and then the op's results, which
    it writes in place. Past `most_shards` its sums would be rounded too often, so it takes more rows instead.

    A loop may finish a tensor whose first `done` rows are there. It then runs over the rows after those, and has no
    results of its own: it writes its last operand, and gives that back.

    The body knows its rows as `symbol`. If the loop `is_batch`, one row may be a whole sample.

    `skipped` is the position of an operand that marks the rows which add nothing to a sum, and whose results may be 0.

    With `leaves_last`, it stops before its last shard, which the ops after it run.
    """

    body: Graph
    extent: Size
    rows: int
    dims: tuple[int | None, ...]
    results: tuple[LoopResult, ...]
    most_shards: int | None = None
    done: int = 0
    symbol: sympy.Symbol = ROWS
    is_batch: bool = False
    skipped: int | None = None
    leaves_last: bool = False

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return Traits(aliases_first=True, written=((len(self.dims) - 1, "self"),)) if self.done else Traits()

    def rows_in(self, extent: int, wanted: int | None = None) -> int:
        """The rows of a full shard, if there are `extent` in all."""
        fewest = -(-extent // self.most_shards) if self.most_shards else 1
        return max(1, fewest, min(wanted or self.rows, extent))

    def shard_sizes(self, rows: int, sizes: Sizes) -> Sizes:
        """The values of the body's own symbols in a shard of `rows`."""
        return {self.symbol: rows}

    def shards(self, rows: int, sizes: Sizes) -> int:
        return -(-evaluate(self.extent, sizes) // rows)

    def last_rows(self, extent: int) -> int:
        return min(extent, (extent - 1) % self.rows_in(extent) + 1)

    def __str__(self) -> str:
        return f"loop<{self.rows} of {self.extent} rows>"


class AddProduct(Intrinsic):
    """`addmm_` or `baddbmm_` into an accumulator of a wider type than the factors'."""

    traits = Traits(aliases_first=True, written=((0, "self"),))


ADD_PRODUCT = AddProduct()


@dataclass(frozen=True, eq=False)
class OnDemand(Intrinsic):
    """An output that `body` computes from the op's operands if anyone reads it. The user holds none of them."""

    body: Graph


@dataclass(frozen=True, eq=False)
class RandomState(Intrinsic):
    """The state of a device's generator at the next draw. A draw has at most one."""

    device: Any
    traits = Traits(ordered=True)


@dataclass(frozen=True, eq=False)
class Replay(Intrinsic):
    """Repeats a draw from the state in its first operand, with a generator of its own."""

    draw: Any
    device: Any
