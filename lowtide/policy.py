"""The tuning constants of the passes and the search. They decide which plan is found, never whether it is right.

A limit that protects accuracy or eager's behaviour is not here, but beside the code that needs it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Policy:
    # --- Picking. An exchange rate is the percent of the job's peak that each 1% of time must buy.
    exchange_rate: float = 0.8
    # Past this many times the unrewritten graph's time, which admits recomputing every layer, the rate is that much
    # higher. A limit there would give up a tenfold saving for the last percent of time.
    usual_slowdown: float = 1.35
    overtime_rate: float = 10
    # The most time by default, and under "min".
    min_slowdown: float = 1.5
    # Plans that differ by less than this share are as good as each other, and the one with less to compile is taken.
    tie: float = 0.01
    # A graph is planned again for gradients from an earlier batch only if its own take these bytes.
    added_gradient_bytes: int = 16 << 20

    # --- A step's budget. A graph that unknown others may follow aims for this share of the free memory.
    unforeseen_share: float = 1 / 8
    # A graph that fits is planned again, to be faster, once it has this many times the room that it was planned for.
    replanned_room: float = 1.5

    # --- The search.
    # The search goes on from both ends of the frontier: the best trade at a high rate, and that at a low one.
    quick_exchange_rate: float = 2
    quick_slowdown: float = 1.1
    lean_exchange_rate: float = 0.05
    # How many candidates a stage is tried on, the leanest first, and how often in a row one stage is.
    parents: int = 4
    rounds: int = 2
    # Every proposal takes time in proportion to its graph. One with more ops than this, folded, gets a narrow search.
    large_graph: int = 2000
    # A plan saves every folded layer's input. Neighbours are joined once those inputs are this many times what one
    # layer saves. Each ratio gives one root.
    inputs_per_layer: tuple[float, ...] = (9, 1)
    # If the layers, written out, work in this many times the bytes that their body predicts, they are not folded.
    composed_error: float = 1.25
    # No rewrite is proposed for less than this share of the working memory.
    worthwhile: float = 0.03
    # By default, a graph that works in fewer bytes is not worth the search.
    tiny_bytes: int = 256 << 10
    # A rewrite that is meant to be free may take this much longer by the cost model, which is not finer than that.
    free_slowdown: float = 1.02
    # The share of the working memory that an enabling stage may add.
    advance: float = 0.25
    # A ladder is left at the first rung whose peak is this many times the lowest before it.
    clearly_more: float = 1.05
    # Steps in the search for the least share of a proposal that meets a byte budget.
    bisections: int = 4
    # Matmul kernels work in tiles of this many rows, and a shard that is no multiple of them wastes the rest.
    tile: int = 16
    # What the segments that are not compiled may cost in all, as shares of the time and of the working memory.
    interpreted_time: float = 0.015
    interpreted_memory: float = 0.01
    interpreted_tries: int = 4

    # --- Restructuring. A program's form is changed only for a tensor of these bytes.
    restructured_bytes: int = 1 << 20
    # A tensor is worth removing by algebra if it has this many times the elements of each of its factors.
    dwarfing: float = 4

    # --- Local rewrites.
    # When all of an identity's sites together raise the peak, up to this many are tried one by one.
    sites_tried_alone: int = 16
    # Terms under this share of the working memory are not accumulated in place, because that has two costs. It ends a
    # segment, and BLAS adds a thin product into its accumulator one rank at a time, which rounds more than eager does.
    accumulate_worthwhile: float = 0.03
    # An output is computed on demand only if it has these bytes.
    on_demand_bytes: int = 1 << 20

    # --- A call without gradients runs eagerly if its widest tensor is under these bytes, or this share of the weights.
    light_bytes: int = 1 << 20
    light_share: float = 1 / 8

    # --- Recording an output.
    # A head makes over this many times the elements of its input. An MLP's hidden layer has up to 4 times.
    head_widening: float = 4
    # At most this many calls may follow the head in its graph, since they no longer run in generated code.
    calls_after_head: int = 48
    # A result is small if it has at most this share of the elements of the head's.
    small_result: float = 1 / 8
    # A record ends at this many calls, and once its head has run this often for small results. A run on a few rows
    # counts as their share, but as no less than `least_head_run`.
    longest_record: int = 4096
    most_head_runs: int = 8
    least_head_run: float = 1 / 128
    # More in-place calls than this in a row are compiled as one op, if they can be.
    traced_edits: int = 4
    # A record that then still has more calls, or more in-place ones, is computed without being compiled.
    most_traced_calls: int = 600
    most_traced_writes: int = 16
    # A record's copies may take this many times the bytes of its widest tensor. Eager's loss holds about as many.
    most_copied: float = 3
    # A graph's outputs are no longer recorded once they have needed this many different compilations.
    most_structures: int = 24

    # --- Sharding.
    # A region grows from *seeds*, the tensors that it should shard. A value with at most this share of a seed's
    # elements is *narrow*, and is stored whole. An MLP's input is at most 3/8 of its hidden layer, so it is narrow.
    narrow: float = 0.4
    # If the rows that stay whole at a region's edge take this share of a seed, the region is grown through them too,
    # at most so many times. That has to bring them down to the second share.
    edge_worthwhile: float = 0.25
    widened_edge: float = 0.7
    most_widenings: int = 2
    # If no split of a seed works, this many are tried of those that its first obstacle allows.
    obstacle_splits: int = 3
    # How many times a region's obstacles are replaced by simpler ops.
    most_openings: int = 6
    # A tensor above this share of the working memory gets every split tried, and a refusal if it cannot be sharded.
    shard_notable: float = 0.1
    # Tensors with equally many elements are one kind.
    kinds_tried: int = 4
    kinds_proposed: int = 2
    # How often the loops may run an op, on average. Along a residual stream, each loop would repeat all earlier layers.
    most_runs: int = 4
    # A new loop starts with many small shards, so that later passes can see the next largest part of the peak. The
    # search chooses the real shard size afterwards.
    first_shards: int = 64

    # --- Parts of a batch.
    # A value with at most this share of the bytes that a typical matmul makes is narrow, and may be kept whole.
    narrow_in_parts: float = 1 / 8
    # One layer's loops end where at most this many such results pass from one recomputed stretch to the next.
    narrow_fence: float = 2.5
    # The batch is looked for among this many ops before the first matmul, and judged by this many after it.
    ops_before_seed: int = 60
    ops_after_seed: int = 300
    most_towers: int = 3
    # If it is set, the whole model is tried in parts of this size alone, whether or not that could pay.
    part_samples: int | None = None
    # A forward with fewer matmuls than this is never put into one loop.
    fewest_matmuls: int = 4
    # A loop must divide this share of the bytes that the best one divides.
    loop_worthwhile: float = 0.1
    # Towers get a loop each if all those loops' sums take under this share of what one sample makes.
    tower_sums: float = 0.05
    # The most loops over the whole model, each of which repeats its forward, and the most over single layers.
    most_passes: int = 3
    most_layer_loops: int = 16
    # One layer's loops are tried along this many dimensions, such as the sequences and the tokens.
    batches_tried: int = 2
    # A later loop repeats up to this many cheap ops to avoid storing a value.
    longest_recipe: int = 12
    # No plan for one sample is expected to need less than this share of the bytes that its ops make.
    least_part: float = 0.002
    # A mask above this share of the working memory is made for one run of queries at a time.
    mask_worthwhile: float = 0.05
    # That is judged with this many runs. The search chooses their real length afterwards.
    first_runs: int = 8
    # A body is planned for a part that makes this many times the bytes of the graph's inputs.
    part_over_inputs: int = 8

    # --- Tiles in space. They are tried if a convolution makes these bytes, and what they must keep whole is at most
    # this share of what the default plan works in without them.
    tiled_bytes: int = 256 << 10
    tiles_gain: float = 0.8
    # Ops stay whole if no tensor of theirs has this share of the largest image's bytes. Each share gives proposals.
    narrow_images: tuple[float, ...] = (1 / 6, 1 / 48)
    # The share of the time that may be repeated to drop all that passes between loops. Each rate gives a proposal.
    tile_rates: tuple[float, ...] = (0.1, 0.5, 4)
    # An axis is tiled if it has this many positions, and is not this many times shorter than the longest.
    shortest_axis: int = 16
    longest_over_shortest: float = 16
    # With batch norm, a batch of this many samples is divided in place of the images.
    tiled_batch: int = 8
    # A loop ends before its halos, at both ends together, reach this share of an axis. What it repeats may add as much.
    most_halo: float = 1 / 8
    # An op that moves positions by more than this share of an axis needs its operand whole.
    longest_shift: float = 1 / 4

    # --- Recomputing.
    # Each exchange rate gives one minimum cut.
    recompute_rates: tuple[float, ...] = (8, 4, 2, 0.7, 0.25, 0.08, 0.02)

    # --- Streaming.
    joins_tried: int = 4
    # The terms count as coupled if this share of what they hold must wait for the end of the forward.
    still_waiting: float = 0.4
    # If the accumulators exceed this share of the peak, adding each gradient at once is also tried, although it makes
    # more segments.
    large_gradients: float = 0.1

    # --- Scheduling updates.
    # The smallest updates wait until the end, where they share segments. Their bytes in all may be this share of the
    # largest update's.
    batched_updates: float = 1 / 16
    # A larger batch of updates takes longer to compile. So if at least `common_updates` are alike, they go in batches
    # of `update_batch`, which share their compiled code.
    common_updates: int = 12
    update_batch: int = 4

    # A backward that hooks wait for pauses at each gradient of these bytes.
    delivered_bytes: int = 64 << 10

    # Under DDP, a weight with at most this share of all weights' bytes is updated once its bucket is reduced. Such
    # updates run in batches of these bytes.
    updated_in_bucket: float = 1 / 8
    updated_together_bytes: int = 16 << 20

    # --- Offloading. A smaller activation is not worth a transfer.
    smallest_stashed: int = 64 << 10
    # The same for the elements of a matrix that is a weight, a gradient or state.
    fewest_hosted: int = 1 << 12
    # An update, or an elementwise op, takes at most these bytes of each hosted tensor to the device at a time.
    piece_bytes: int = 32 << 20
    # Outside equal layers, this share of the hosted inputs, or of the gradients, moves together.
    visit_share: float = 1 / 16
    # Streamed tensors of many sizes fragment a GPU's allocator. Such a plan aims at this share of its room.
    streaming_share: float = 0.85
    # It may also take this many times as long as the fastest that fits, to need less.
    streaming_patience: float = 1.03
    # A written input leaves after the update that it is part of, which is taken to have at most this many more ops.
    longest_update: int = 32
    # A budget moves a kind of tensor unasked only if that frees these bytes, beyond two of the largest.
    least_moved_bytes: int = 64 << 20
    # If anything has to move, more does, until this share of the limit holds the rest and three of the largest weight.
    resident_share: float = 0.8
    # Frozen weights that fit beside a plan stay on the device, but leave this share of the limit free.
    unkept_share: float = 0.05

    # --- The arena.
    # A smaller tensor fragments nothing, and is quicker from the allocator.
    smallest_placed: int = 1024
    # The search for offsets runs this long, unless the arena is within `placed_closely` of the most that is live.
    placing_seconds: float = 2.0
    placed_closely: float = 1.005
    # How often a graph is planned again, for a lower budget, when its arena does not fit.
    arena_replans: int = 2


NARROW: dict[str, Any] = {
    "parents": 1,
    "rounds": 1,
    "kinds_tried": 2,
    "kinds_proposed": 1,
    "most_openings": 2,
    "most_widenings": 0,
    "obstacle_splits": 1,
    "batches_tried": 1,
    "recompute_rates": (4, 0.7, 0.08),
}

_USUAL = Policy()
_current = ContextVar("policy", default=_USUAL)


def policy() -> Policy:
    return _current.get()


@contextmanager
def changed_policy(**changes: Any) -> Iterator[None]:
    """Applies to the graphs that this thread plans meanwhile."""
    token = _current.set(replace(policy(), **changes))
    try:
        yield
    finally:
        _current.reset(token)
