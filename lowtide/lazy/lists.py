"""Lazy outputs that wait in a list for second derivatives. They are computed for each op that reads them, and not kept.

If they were kept, as usual, the list would have filled up by the end of the first product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lowtide.compat.autograd import graph_is_kept, is_in_backward
from lowtide.compat.dispatch import OpOverload, tree_leaves, tree_map
from lowtide.compat.schemas import traits_of
from lowtide.compat.subclass import on_real_tensors
from lowtide.lazy.calls import Ref, needed_by, replay
from lowtide.lazy.memory import Memory, Record, calling, live_records, records_of
from lowtide.lazy.programs import Site
from lowtide.lazy.recorder import memory_of, ref_of
from lowtide.remarks import Rewrite, note_rewrite

# A loop that finishes each mini-batch still holds the last one's output while it makes the next.
_LEAST_ENTRIES = 3

_sites_with_lists: WeakValueDictionary[int, Site] = WeakValueDictionary()


def may_glimpse(op: OpOverload, memories: Sequence[Memory]) -> bool:
    """Whether these are in a list, and `op` keeps no hold on them."""
    traits, records = traits_of(op), records_of(memories)
    if traits.written or traits.aliases_first or all(memory.is_small for memory in memories):
        return False
    return all(map(is_listed, records))


def is_listed(record: Record) -> bool:
    """A backward that keeps its graph must have read an output of its site before, or be reading this one."""
    site = record.site
    if not (id(site) in _sites_with_lists or (is_in_backward() and graph_is_kept())) or not site.options.allows(
        "stream"
    ):
        return False
    peers = [
        each for reference in live_records.valuerefs() if (each := reference()) and each.site.source == site.source
    ]
    if sum(any(memory.is_waiting for memory in each.memories) for each in peers) < _LEAST_ENTRIES:
        return False
    _sites_with_lists[id(site)] = site
    if record.runs_left > 0:  # each product may take the loss again
        record.runs_left = math.inf
    return True


def glimpsed(nest: Any) -> Any:
    """`nest`, with a new real tensor for each lazy one that waits."""
    waiting = {id(leaf): (leaf, memory) for leaf in tree_leaves(nest) if (memory := memory_of(leaf))}
    reads = [memory.read(ref_of(leaf)) for leaf, memory in waiting.values()]
    record = records_of(memory for _, memory in waiting.values())[0]
    detail = f"the output {list(record.like.shape)} is in a list, and is computed again for each op that reads it"
    note_rewrite(Rewrite("stream", detail, record.site.source))
    with calling(as_the_user=False), on_real_tensors(), record.on_its_stream():
        values: dict[int, Tensor] = dict(zip(waiting, replay(needed_by(reads), list(map(Ref, reads))), strict=True))
    if record.stream is not None:
        torch.cuda.current_stream(record.device).wait_stream(record.stream)
    return tree_map(lambda leaf: values.get(id(leaf), leaf), nest)
