"""The memory that FSDP2 holds around a graph, which sees only the gathered weights."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from lowtide.compat.unwrapping import plain_tensors_in


class Sharded:
    """Make it during `root`'s forward. It is false if nothing in `root` is sharded."""

    def __init__(self, root: nn.Module | None) -> None:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        modules = root.modules() if root is not None and fsdp else ()
        states = [each._get_fsdp_state() for each in modules if fsdp and isinstance(each, fsdp.FSDPModule)]
        self._groups: WeakSet[Any] = WeakSet(group for state in states for group in _groups_of(state))
        # The root's weights stay gathered, and their gradients whole, until backward ends.
        self._layers: WeakSet[Any] = WeakSet(x for state in states if not state._is_root for x in _groups_of(state))
        reduced = max((_whole_bytes(group, reduced=True) for group in self._groups), default=0)
        in_flight = (_whole_bytes(group, reduced=False) + _whole_bytes(group, reduced=True) for group in self._layers)
        # One group's gradients being packed, beside a layer being gathered ahead and another being reduced.
        self.buffer_bytes = reduced + max(in_flight, default=0)

    def __bool__(self) -> bool:
        return bool(self._groups)

    def shards(self) -> list[Tensor]:
        """This rank's part of every weight."""
        return [each.sharded_param for group in self._groups for each in group.fsdp_params]

    def passing(self) -> set[int]:
        """The ids of the gathered weights whose gradients are reduced, and freed, after their own layer."""
        return {id(getattr(each, "_unsharded_param", None)) for group in self._layers for each in group.fsdp_params}


def _groups_of(state: Any) -> Iterator[Any]:
    return filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])


def _whole_bytes(group: Any, *, reduced: bool) -> int:
    policy, nbytes = group.mp_policy, 0
    for shard in (each.sharded_param for each in group.fsdp_params if each.sharded_param.requires_grad or not reduced):
        dtype = (policy.reduce_dtype if reduced else None) or policy.param_dtype or shard.dtype
        nbytes += sum(each.numel() for each in plain_tensors_in(shard)) * dtype.itemsize
    return nbytes * group.mesh_info.shard_mesh_size
