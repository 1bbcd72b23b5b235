"""The gradients of a tensor's pieces are joined, not each padded with zeros and then added.

join_pieces:  pad(a, at 0) + pad(b, at 1) + pad(c, at 2)  =  cat([a, b, c])
"""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_zeros
from lowtide.graph.simplify import without_dead_code
from lowtide.passes.restructure.common import sums_in
from lowtide.policy import policy
from lowtide.proposals import Context, Proposal, summary

aten = torch.ops.aten

_FEWEST = 3


class _Piece(NamedTuple):
    dim: int
    start: int
    stop: int
    value: Value


def join_pieces(graph: Graph, context: Context) -> Proposal | None:
    replacements: dict[Op, list[Op]] = {}
    for last, terms in sums_in(graph):
        if len(terms) < _FEWEST or len(terms) * graph.nbytes(last.result) < policy().restructured_bytes:
            continue
        found = [_piece(graph, term) for term in terms]
        dim = max((dims := Counter(piece.dim for piece in found if piece)), key=dims.__getitem__, default=0)
        pieces = sorted((piece for piece in found if piece and piece.dim == dim), key=lambda piece: piece.start)
        if len(pieces) >= _FEWEST and all(a.stop <= b.start for a, b in pairwise(pieces)):
            others = [term for term, piece in zip(terms, found, strict=True) if piece not in pieces]
            builder = context.builder(last.origin)
            builder.define(last.result, builder.trace(_joined, pieces, others, list(last.result.shape)))
            replacements[last] = builder.ops
    sites = [(f"{op.result.describe(graph.sizes)} is joined from its pieces", op.origin) for op in replacements]
    return (
        Proposal(without_dead_code(graph.replacing(replacements)), [summary("join_pieces", sites)]) if sites else None
    )


def _piece(graph: Graph, padded: Value) -> _Piece | None:
    op = graph.producer.get(padded)
    if op and op.target in (aten.select_backward.default, aten.slice_backward.default):
        value = op.args[0]
    elif op and op.target in (aten.select_scatter.default, aten.slice_scatter.default) and is_zeros(graph, op.args[0]):
        value = op.args[1]
    else:
        return None
    size = padded.shape[dim := op.named["dim"] % padded.rank]
    first, length = (op.named["index"], 1) if "index" in op.named else (op.named["start"] or 0, value.shape[dim])
    is_plain = op.named.get("step", 1) == 1 and value.dtype == padded.dtype and graph.root(value) not in graph.written
    if not is_plain or any(type(each) is not int for each in (size, first, length)):
        return None
    start = slice(first, None).indices(size)[0]
    return _Piece(dim, start, start + length, value)


def _joined(pieces: list[tuple[int, int, int, Tensor]], others: list[Tensor], shape: list[int]) -> Tensor:
    dim, like, parts, end = pieces[0][0], pieces[0][-1], list[Tensor](), 0

    def gap(stop: int) -> list[Tensor]:
        return [like.new_zeros([*shape[:dim], stop - end, *shape[dim + 1 :]])] if stop > end else []

    for _, start, stop, piece in pieces:
        parts += [*gap(start), piece if piece.dim() == len(shape) else piece.unsqueeze(dim)]
        end = stop
    return sum(others, torch.cat([*parts, *gap(shape[dim])], dim))
