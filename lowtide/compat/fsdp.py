"""The memory that FSDP2 holds around a graph, which sees only the gathered weights."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from lowtide.compat.unwrapping import plain_tensors_in


def is_fsdp_hook(hook: Any) -> bool:
    """FSDP gathers its weights in a hook on each output, which runs without a gradient as well."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.fsdp")


class Sharded:
    """For the modules that are being called, the innermost first. It is false if nothing in them is sharded.

    The root's weights stay gathered, and their gradients whole, until backward ends. Inside any other sharded module,
    `share` is what a rank keeps of each gathered byte.
    """

    def __init__(self, called: Sequence[nn.Module]) -> None:
        states = _states_of(list(called[-1].modules()) if called else [])
        self._groups: WeakSet[Any] = WeakSet(group for state in states for group in _groups_of(state))
        layers = [group for state in states if not state._is_root for group in _groups_of(state)]
        # One group's gradients being packed, beside a layer being gathered ahead and another being reduced.
        self.buffer_bytes = max(map(_reduced_bytes, self._groups), default=0)
        self.buffer_bytes += max((_gathered_bytes(group) + _reduced_bytes(group) for group in layers), default=0)
        own = next((group for state in _states_of(called)[:1] for group in _groups_of(state) if group in layers), None)
        self.share = own and _whole_bytes(own, None) / own.mesh_info.shard_mesh_size / max(1, _gathered_bytes(own))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def shards(self) -> list[Tensor]:
        """This rank's part of every weight."""
        return [each.sharded_param for group in self._groups for each in group.fsdp_params]


def _states_of(modules: Sequence[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [each._get_fsdp_state() for each in modules if isinstance(each, fsdp.FSDPModule)] if fsdp else []


def _groups_of(state: Any) -> Iterator[Any]:
    """Not those of `replicate`, which uses the same classes and shards nothing."""
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return (group for group in groups if group and hasattr(group.mesh_info, "shard_mesh_size"))


def _gathered_bytes(group: Any) -> int:
    return _whole_bytes(group, group.mp_policy.param_dtype)


def _reduced_bytes(group: Any) -> int:
    return _whole_bytes(group, group.mp_policy.reduce_dtype or group.mp_policy.param_dtype, only_trained=True)


def _whole_bytes(group: Any, dtype: Any, *, only_trained: bool = False) -> int:
    shards = [x.sharded_param for x in group.fsdp_params if x.sharded_param.requires_grad or not only_trained]
    local = sum(each.numel() * (dtype or each.dtype).itemsize for shard in shards for each in plain_tensors_in(shard))
    return local * group.mesh_info.shard_mesh_size
