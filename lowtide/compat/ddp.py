"""DistributedDataParallel's buckets. It does all the reducing itself, so no rank need know what another does."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, distributed
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from lowtide.errors import LowtideError

# It is given a bucket's weights, each with its gradient inside the bucket, the reduction that fills those, and whether
# the bucket is backward's last.
Listener = Callable[[list[tuple[Tensor, Tensor]], Future[Tensor], bool], None]

_hooks: weakref.WeakKeyDictionary[Any, _Hook | None] = weakref.WeakKeyDictionary()


def active_ddp() -> DistributedDataParallel | None:
    """The one whose forward is running."""
    return DistributedDataParallel._get_active_ddp_module()


def why_unwatchable(ddp: Any) -> str | None:
    """Unless there is a reason, `ddp` now has a hook that reduces as it did before."""
    if ddp.find_unused_parameters or ddp.static_graph or ddp._delay_all_reduce_params:
        return "DDP may learn only at the end which weights got a gradient"
    if ddp._join_config.enable:
        return "a rank may have joined"
    if ddp not in _hooks:
        _hooks[ddp] = hook = _Hook(ddp)
        try:
            distributed._register_comm_hook(ddp.reducer, None, hook)
        except RuntimeError:  # it takes only one
            _hooks[ddp] = None
    is_ours = (ours := _hooks[ddp]) is not None and ours.users is None
    return None if is_ours else "DDP has a communication hook of its own"


def register_in_our_place(register: Callable[..., None], ddp: Any, state: object, hook: Callable[..., Any]) -> None:
    """DDP takes only one hook, and the user's may come after ours."""
    if (ours := _hooks.get(ddp)) is None or ours.users:
        return register(ddp, state, hook)
    ddp._check_comm_hook(hook)
    ours.users = partial(hook, state)
    return None


@contextmanager
def watching_buckets(ddp: Any, listener: Listener) -> Iterator[None]:
    hook = _hooks[ddp]
    assert hook
    hook.listener = listener
    try:
        yield
    finally:
        hook.listener = None


class _Hook:
    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.proxy(ddp)
        self.listener: Listener | None = None
        self.users: Callable[[Any], Future[Tensor]] | None = None

    def __call__(self, _: None, bucket: Any) -> Future[Tensor]:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        if self.users:
            return self.users(bucket)
        if self._ddp._join_config.enable and not self._ddp._divide_by_initial_world_size:
            raise LowtideError('join(divide_by_initial_world_size=False) needs a step with disable=["schedule"]')
        future = allreduce_hook(self._ddp.process_group, bucket)
        if self.listener and not bucket.buffer().is_sparse:
            pairs = zip(bucket.parameters(), bucket.gradients(), strict=True)
            gradients = [(each, _laid_out_as(each, view)) for each, view in pairs if each.is_floating_point()]
            self.listener(gradients, future, bucket.is_last())
        return future


def _laid_out_as(weight: Tensor, view: Tensor) -> Tensor:
    """A bucket holds a gradient in its weight's layout, but hands it out as if it were contiguous."""
    return view.as_strided(weight.shape, weight.stride()) if is_non_overlapping_and_dense_or_false(weight) else view
