"""A shallow model with a wide head under DDP and FSDP2, for each thing that `apply_passes` can be given."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests.integration.common import TiedModel, assert_trains_like_eager, batches, unchanged


def replicated(model, **settings):
    model = DistributedDataParallel(model, **settings)
    return model, model.no_sync


def sharded(model, *, reshard=True):
    shard = partial(fully_shard, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), reshard_after_forward=reshard)
    for block in model.blocks:
        shard(block)
    shard(model)

    class Unsynchronised:
        def __enter__(self):
            model.set_requires_gradient_sync(False)

        def __exit__(self, *_):
            model.set_requires_gradient_sync(True)

    return model, Unsynchronised


WRAPPERS = {
    "ddp": replicated,
    "ddp_with_views_and_unused": partial(replicated, gradient_as_bucket_view=True, find_unused_parameters=True),
    "fsdp": sharded,
    "fsdp_kept_whole": partial(sharded, reshard=False),
}
# A wrapper, and what `apply_passes` is given: the model before it is wrapped or after, or more.
SCENARIOS = [
    ("ddp", "model"),
    ("ddp", "wrapped model"),
    ("ddp", "step"),
    ("ddp_with_views_and_unused", "model and optimizer"),
    ("fsdp", "model"),
    ("fsdp", "step"),
    ("fsdp_kept_whole", "wrapped model and optimizer"),
]


def train(wrapper, target, model, prepare):
    def at(*targets):
        return prepare if target in targets else unchanged

    model, no_sync = WRAPPERS[wrapper](at("model", "model and optimizer")(model))
    model = at("wrapped model", "wrapped model and optimizer")(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    optimizer = at("model and optimizer", "wrapped model and optimizer")(optimizer)

    def backward(batch, context):
        with context():
            loss, _ = model(*batch)
            (loss / 2).backward()
        return loss.detach()

    @at("step")
    def step(first, second):
        losses = backward(first, no_sync), backward(second, nullcontext)
        optimizer.step()
        optimizer.zero_grad()
        return losses

    # The ranks' data differ, so an update before the reduction would part their weights.
    data = [batches(2, seed=dist.get_world_size() * index + dist.get_rank()) for index in range(3)]
    losses = torch.stack([loss for pair in data for loss in step(*pair)])
    logits = model(*data[0][0])[1].detach()  # read only after the next update
    step(*data[0])
    weights = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in model.state_dict().items()}
    for name, weight in weights.items():
        everyones = [torch.empty_like(weight) for _ in range(dist.get_world_size())]
        dist.all_gather(everyones, weight)
        assert torch.equal(*everyones), f"the ranks disagree on {name}"
    return {"losses": losses, "logits": logits, **weights}, partial(step, *data[0])


def stays_in_step(wrapper, target):
    assert assert_trains_like_eager(TiedModel, partial(train, wrapper, target)).share < 1 / 3
