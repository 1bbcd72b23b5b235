"""The record that the op table keeps for each op."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from lowtide.graph.ir import Op
from lowtide.graph.sizes import Sizes


class Kind(enum.Enum):
    OPAQUE = enum.auto()  # a kernel of its own, which fuses with nothing
    POINTWISE = enum.auto()
    FACTORY = enum.auto()  # reads no tensor's contents
    GATHER = enum.auto()  # each element of the result is read from one place that an index or an offset gives
    SCATTER = enum.auto()  # touches only the indexed elements of its first operand, if it writes in place
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()  # a matrix product, with or without a bias
    HEAVY = enum.auto()  # any other op whose time goes by its arithmetic, and not by the bytes that it moves


class Family(enum.Enum):
    """Ops that do one job, on different devices or in different directions."""

    NONE = enum.auto()
    ATTENTION = enum.auto()
    RECURRENT = enum.auto()
    BATCH_NORM = enum.auto()


class Scratch(enum.Flag):
    """Why a kernel takes memory beyond its results. `target/scratch/` says what each reason costs on each device."""

    NONE = 0
    CONTIGUOUS_OPERANDS = enum.auto()
    CONTIGUOUS_IMAGES = enum.auto()  # channels-last counts as contiguous
    MASK = enum.auto()  # one byte for each element of the result
    CONVERTED_OPERANDS = enum.auto()
    CONVOLUTION = enum.auto()
    CPU_ATTENTION = enum.auto()
    CPU_TEMPORARY = enum.auto()  # of its first operand's size
    GPU_TEMPORARY = enum.auto()
    GPU_TWO_TEMPORARIES = enum.auto()
    CUDNN_ATTENTION_BACKWARD = enum.auto()
    FLASH_ATTENTION_BACKWARD = enum.auto()
    EFFICIENT_ATTENTION = enum.auto()
    EFFICIENT_ATTENTION_BACKWARD = enum.auto()
    PADDED_POINTS = enum.auto()
    PARTIAL_ROWS = enum.auto()
    PARTIAL_WEIGHT_GRADIENTS = enum.auto()
    SORTED_WRITES = enum.auto()
    SORTED_ROWS = enum.auto()
    DIGIT_COUNTS = enum.auto()


class Combiner(enum.Enum):
    """How the shards' partial results make the whole."""

    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    LOG_SUM = enum.auto()
    MOMENTS = enum.auto()  # a count, a mean and the squared deviations from it


Labels = Sequence[Hashable]


@dataclass(frozen=True)
class Signature:
    """Which dimensions of a call's operands and results correspond, as in an einsum.

    A dimension may be split where it has a label; one labelled None must stay whole. If a result lacks the label, each
    shard gives a partial result, and `combiner` says how those combine. With `broadcasts`, an operand may have size 1,
    or no dimension at all, under a label. With `ignores_zeros`, rows of the combiner's neutral value, such as zeros for
    a sum, add nothing to a partial result. With `private_results`, a result that lacks the label is no partial result,
    but something that only the op's own backward reads.
    """

    operands: Sequence[Labels]
    results: Sequence[Labels]
    combiner: Combiner | None = None
    broadcasts: bool = False
    ignores_zeros: bool = True
    private_results: bool = False


@dataclass(frozen=True)
class OpInfo:
    """The defaults are safe for any op: it is never split, and nothing moves through it."""

    kind: Kind = Kind.OPAQUE
    family: Family = Family.NONE
    # It has no effect but its results. For torch's ops this is read from the schema.
    pure: bool = False
    # The groups of argument positions that it is linear in, one group at a time.
    linear: tuple[tuple[int, ...], ...] = ()
    split: Callable[[Op], Signature | None] | None = None
    # A further rule, for a call whose first operand is zeros.
    split_into_zeros: Callable[[Op], Signature | None] | None = None
    # Why it has no split rule, from `whole.py`.
    stays_whole: str = ""
    # Products and heavy ops have one. Others are priced by the element, as `transcendental` exponentials if any.
    flops: Callable[[Op, Sizes], float] | None = None
    transcendental: float = 0
    scratch: Scratch | Callable[[Op, Sizes], int] = Scratch.NONE

    # Its tensors correspond dimension by dimension, except along its argument `dim`.
    aligned: bool = False
    # Its `out=` kernel writes straight into the tensor. Others resize it, or compute elsewhere and copy.
    direct_out: bool = False
    # Given a call whose tensors were split, it mends the arguments that repeat their sizes.
    resize: Callable[[Op], Op] | None = None
    # Its result holds whatever was in memory, so two equal calls are not one.
    uninitialised: bool = False
    # It addresses its operand's storage, so it would see any change of layout.
    reads_storage: bool = False
    # It is tagged as random only for an optional part, such as attention's dropout.
    draws_inside: bool = False
    # Its kernel reads each row's statistics as if they were contiguous.
    contiguous_statistics: bool = False
    # Its kernel may rely on its operands' layouts, so a shard must be laid out as the whole tensor was.
    keeps_layouts: bool = False
    # A lazy tensor may record it: it has no effect that its schema hides, as batch norm's hides a write. That holds for
    # all pointwise ops, reductions, gathers and scatters.
    can_wait: bool = False
    # It raises for some values of its operands, other than an index that is out of range.
    checks_values: bool = False
    # Outside Inductor it has only reference code, whose temporaries the memory model does not know.
    needs_compiling: bool = False
