"""Gives oneDNN the convolutions of one volume whose windows a CPU would write out."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from lowtide.compat.convolutions import DIRECT, is_unfolded
from lowtide.graph.ir import Op
from lowtide.graph.sizes import is_symbolic
from lowtide.proposals import Candidate, Context, Proposal, summary
from lowtide.target.devices import target_of


def direct_convolutions(candidate: Candidate, context: Context) -> Iterator[Proposal]:
    if changed := {op: [new] for op in candidate.graph.ops if (new := directly(op)) is not op}:
        sites = [("a volume is convolved without writing out its windows", op.origin) for op in changed]
        yield Proposal(candidate.graph.replacing(changed), [summary("direct_convolutions", sites)])


def directly(op: Op) -> Op:
    """`op` itself, unless it is such a convolution at some value of its sizes."""
    if op.target not in DIRECT or not target_of(op.result.device).is_cpu or not torch.backends.mkldnn.is_available():
        return op
    named = op.named
    image, smallest = named["input"], [1 if is_symbolic(size) else size for size in named["input"].shape]
    lists = [named[name] for name in ("stride", "padding", "dilation", "output_padding")]
    is_plain = image.rank == 5 and image.dtype is torch.float32 and all(len(each) == 3 for each in lists)
    # oneDNN takes no output padding that reaches the stride.
    is_plain = is_plain and all(more < step for more, step in zip(lists[-1], lists[0], strict=True))
    if (
        not is_plain
        or not torch.backends.mkldnn.enabled
        or not is_unfolded(smallest, named["weight"].shape, named["groups"])
    ):
        return op
    return op.but(target=DIRECT[op.target])
