"""Proposes loops over the tiles of a convolutional network's images, or over its batch if batch norm couples that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lowtide.graph.intrinsics import CUT
from lowtide.graph.ir import Graph, Intrinsic, Value
from lowtide.graph.kinds import is_heavy
from lowtide.graph.layers.runs import bytes_in_all_layers
from lowtide.graph.sizes import concrete
from lowtide.passes.loops.batch.region import is_batch_norm
from lowtide.passes.loops.opening import opened
from lowtide.passes.loops.space.emit import with_tiles
from lowtide.passes.loops.space.keeping import Keeping
from lowtide.passes.loops.space.prepare import prepared, with_activations_repeated
from lowtide.passes.loops.space.region import Space, images_in
from lowtide.policy import policy
from lowtide.proposals import Context, Proposal
from lowtide.remarks import Rewrite


def has_large_images(graph: Graph) -> bool:
    """Whether convolutions also make most of what the forward's heavy ops make."""
    images = [bytes_in_all_layers(graph, image) for image in images_in(graph)]
    made = sum(bytes_in_all_layers(graph, op.result) for op in graph.ops if is_heavy(op) and not op.origin.backward)
    return 2 * sum(images) > made and graph.nbytes(images_in(graph)[0]) >= policy().tiled_bytes


def in_tiles(graph: Graph, context: Context, most_kept: float, seconds: float, most_added: float) -> Iterator[Proposal]:
    """`graph` is not folded, and takes `seconds`. No proposal keeps more bytes, or repeats more seconds, than given."""
    widest = images_in(graph)[0]
    for dims in _likely_dims(graph, widest):
        seen = set()
        for narrow in (share * graph.nbytes(widest) for share in policy().narrow_images):
            if (count := sum(graph.nbytes(image) > narrow for image in images_in(graph))) in seen:
                continue
            seen.add(count)
            space = _space(graph, dims, narrow, context)
            keeping, is_new = Keeping(space, context.model), True
            keeping.drop(0)
            kept = max(1, keeping.peak)
            for rate in policy().tile_rates:
                is_new |= keeping.drop(rate * seconds / kept)
                if keeping.added > most_added:
                    break
                if is_new and keeping.peak <= most_kept and (phases := list(keeping.phases())):
                    what = "parts of the batch" if dims == (0,) else "tiles"
                    detail = (
                        f"{len(phases)} loop{'s' * (len(phases) > 1)} over {what} of {widest.describe(graph.sizes)}"
                    )
                    rewrite = Rewrite("tiles", detail, widest.origin.source)
                    yield Proposal(with_tiles(space, phases, keeping.whole, context), [rewrite])
                is_new = False


def _likely_dims(graph: Graph, image: Value) -> Iterator[tuple[int, ...]]:
    """The long dimensions of space. A batch needs no halo, so it takes their place if it is long enough."""
    batch, _, *lengths = concrete(image.shape, graph.sizes)
    if batch >= policy().tiled_batch and any(map(is_batch_norm, graph.ops)):
        yield (0,)
        return
    shortest = max(policy().shortest_axis, max(lengths) / policy().longest_over_shortest)
    if dims := tuple(dim for dim, length in enumerate(lengths, 2) if length >= shortest):
        yield dims


def _space(graph: Graph, dims: Sequence[int], narrow: float, context: Context) -> Space:
    def grown(graph: Graph) -> Space:
        return Space(graph, [image for image in images_in(graph) if graph.nbytes(image) > narrow], dims, narrow)

    graph = prepared(graph, narrow, context)
    for _ in range(policy().most_openings):
        blocked = [op for op in grown(graph).obstacles if op.name != "var_mean"]
        if graph is (graph := opened(graph, blocked, context)):
            break
    space = grown(with_activations_repeated(graph, narrow, context))
    for op, value in sorted(space.obstacles.items(), key=lambda pair: space.graph.position[pair[0]]):
        is_plain = op.target is not CUT and not isinstance(op.target, Intrinsic) and not op.is_view
        if is_plain and space.graph.nbytes(value) >= space.graph.nbytes(images_in(space.graph)[0]):
            reason = f"{op.name} needs all of {value.describe(graph.sizes)} at once, so that is stored between loops"
            context.refuse("tiles", reason, op.origin)
            break
    return space
