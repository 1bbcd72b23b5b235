"""What the restructurings look for: the rows of a tensor, and the terms of a sum."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch

from lowtide.graph.cached import remembered
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import is_plain_add
from lowtide.graph.simplify import escaping
from lowtide.policy import policy

aten = torch.ops.aten

Rows = tuple[Value, ...]


def is_large(graph: Graph, value: Value) -> bool:
    return graph.nbytes(value) >= policy().restructured_bytes


def is_private(graph: Graph, op: Op) -> bool:
    """Whether it may run at another time or in another form, with nobody the wiser."""
    is_written = any(graph.root(value) in graph.written for value in (*op.operands, *op.values))
    return not (op.is_ordered or is_written) and _handed_out(graph).isdisjoint(map(graph.root, op.values))


@remembered
def _handed_out(graph: Graph) -> set[Value]:
    """An input that is handed back says nothing about the ops that view it."""
    return {graph.root(value) for value in escaping(graph) if value in graph.producer}


def taken_apart(graph: Graph) -> dict[Rows, tuple[Value, int]]:
    """Each tensor whose rows along one dimension are all taken, as by a Python loop, and that dimension."""
    taken: dict[tuple[Value, int], dict[int, Value]] = defaultdict(dict)
    for op in (op for op in graph.ops if op.target in (aten.select.int, aten.unbind.int)):
        whole = op.args[0]
        size = whole.shape[dim := op.named["dim"] % whole.rank]
        if type(size) is int and size > 1 and type(index := op.named.get("index", 0)) is int:
            taken[whole, dim].update(enumerate(op.values, index % size))
    complete = {key: rows for key, rows in taken.items() if len(rows) == key[0].shape[key[1]]}
    return {tuple(rows[index] for index in range(len(rows))): key for key, rows in complete.items()}


def sums_in(graph: Graph) -> Iterator[tuple[Op, list[Value]]]:
    """The last addition of each sum, and its terms."""

    def is_inner(value: Value) -> bool:
        op, readers = graph.producer.get(value), graph.users[value]
        is_link = op is not None and len(readers) == 1 and is_plain_add(op) and is_plain_add(readers[0])
        return is_link and op is not None and is_private(graph, op)

    for last in (op for op in graph.ops if is_plain_add(op) and not is_inner(op.result)):
        terms, pending = [], list(last.args)
        while pending:
            if is_inner(value := pending.pop()):
                pending += graph.producer[value].args
            else:
                terms.append(value)
        if graph.written.isdisjoint(map(graph.root, (*terms, last.result))):
            yield last, terms[::-1]
