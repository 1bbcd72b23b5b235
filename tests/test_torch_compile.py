"""`torch.compile(backend="lowtide")` has the settings and the fallbacks of `apply_passes`."""

import copy
import pickle

import numpy as np
import pytest
import torch

import lowtide
from lowtide.capture.backend import Backend
from lowtide.capture.patches import settings
from tests.test_dynamo_settings import is_compiled
from tests.training import Net, batch


def by_backend(target, **options):
    return torch.compile(target, backend="lowtide", options={"executor": "aten", "strict": True, **options})


@pytest.mark.parametrize("again", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_the_backend_notices_a_new_hook(again):
    model = again(by_backend(Net()))
    model(*batch())
    model.down.register_forward_hook(lambda _, inputs, output: 0 * output)
    assert model(*batch()).item() == pytest.approx(np.log(32))


def test_the_backend_leaves_draws_to_numpy_also_after_the_patches_were_removed():
    by_backend(torch.neg)
    lowtide.remove_patches()
    np.random.seed(0)
    drawn = by_backend(lambda x: x * np.random.rand())(torch.ones(()))
    assert drawn.item() == pytest.approx(np.random.RandomState(0).rand())


def test_the_backend_has_lowtides_limit_and_raises_at_it(monkeypatch):
    monkeypatch.setattr(settings, "_RECOMPILE_LIMIT", 9)
    weight = torch.ones(2, requires_grad=True)

    def loss(name):
        return (weight * len(name)).sum()

    assert all(is_compiled(by_backend(loss)("x" * length)) for length in range(2, 11))
    with pytest.raises(lowtide.LowtideError, match="recompile limit is reached after 9"):
        by_backend(loss)("another name")


def test_ddp_does_not_split_the_backends_graph(tmp_path, monkeypatch):
    graphs, compile_graph = [], Backend.__call__
    monkeypatch.setattr(Backend, "__call__", lambda *args: graphs.append(args) or compile_graph(*args))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        by_backend(torch.nn.parallel.DistributedDataParallel(Net(512), bucket_cap_mb=1))(*batch(width=512)).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert len(graphs) == 1


def test_a_handler_runs_through_the_backend():
    def rows(table, index):
        try:
            assert (index < 3).all()
            return table[index]
        except AssertionError:
            return -table

    assert by_backend(rows)(torch.ones(3), torch.tensor([5])).tolist() == [-1] * 3


def test_other_backends_keep_their_own_settings():
    by_backend(Net())(*batch())
    seen = []

    def backend(module, inputs):
        seen.append(torch._dynamo.config.trace_numpy)
        return module.forward

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(()))
    assert seen == [True]


def test_a_disabled_dynamo_is_named_under_a_budget():
    with torch._dynamo.config.patch(disable=True), pytest.raises(lowtide.BudgetError, match="TORCH_COMPILE_DISABLE"):
        by_backend(Net(), budget="1GiB")(*batch())
