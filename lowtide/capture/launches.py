"""Makes each call of a user's Triton kernel one pure op with tensors for results.

As it is traced, the call copies every tensor that it writes, even an empty one, and gives them in a dictionary.
"""

from __future__ import annotations

from lowtide.compat.launches import TRACED_LAUNCH, launch
from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.ops import info


def with_plain_launches(graph: Graph) -> Graph:
    replacements: dict[Op, list[Op]] = {}
    for op in graph.ops:
        if op.target is TRACED_LAUNCH and op.values:
            readers = {reader.args[1]: reader for reader in graph.users[op.result]}
            if len(readers) == len(graph.users[op.result]):
                replacements[op] = [_plain(graph, op, readers)]
                replacements |= {reader: [] for reader in readers.values()}
    return graph.replacing(replacements) if replacements else graph


def _plain(graph: Graph, op: Op, readers: dict[str, Op]) -> Op:
    arguments, names = op.kwargs["kwargs"], op.kwargs["tensors_to_clone"]
    written = {name: arguments[name] for name in names}
    blanks = {name: (x.shape, x.stride, x.dtype, x.device) for name, x in written.items() if _is_blank(graph, x)}
    read = {name: argument for name, argument in arguments.items() if name not in blanks}
    results = tuple(readers[name].result if name in readers else written[name].like() for name in names)
    return op.but(target=launch, kwargs={**op.kwargs, "kwargs": read, "blanks": blanks}, results=results, unpacks=True)


def _is_blank(graph: Graph, value: Value) -> bool:
    maker = graph.producer.get(graph.base(value))
    return maker is not None and info(maker).uninitialised
