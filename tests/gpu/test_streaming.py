"""A model that is larger than its budget, under the race checker."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import lowtide
from lowtide.hosting import homes
from lowtide.hosting.cells import kept_bytes
from lowtide.hosting.tensor import Hosted, on_host
from tools.dry_gpu import state

pytestmark = [pytest.mark.brief, pytest.mark.races]

MIB = 1 << 20
OPTIONS = {"executor": "aten", "strict": True}
ALL = ["weights", "gradients", "optimizer"]


class Layers(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.square().mean()


def large(depth=24):
    """Each layer takes 16 MiB, which nothing touches."""
    with torch.device("meta"):
        model = Layers(depth, 2048)
    return model.to_empty(device="cpu")


def train(model, optimizer, x, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).backward(), model(-x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()


def peak_of(work):
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


def budget_of(mib):
    """Above what earlier tests and the libraries' workspaces hold."""
    square = torch.ones(8, 8, device="cuda", requires_grad=True)
    (square @ square).sum().backward()
    return torch.cuda.memory_allocated() + mib * MIB


def test_moving_training_resuming_and_evaluating_keep_to_the_budget():
    budget, model = budget_of(192), large()
    addresses, pinned = [each.data_ptr() for each in model.parameters()], homes.taken["RAM"]

    def job():
        x = torch.ones(64, 2048, device="cuda")
        lowtide.apply_passes(model, budget=budget, **OPTIONS).cuda()
        train(model, optimizer := torch.optim.AdamW(model.parameters()), x)
        assert homes.taken["RAM"] - pinned < 4.1 * 24 * 16 * MIB
        saved = optimizer.state_dict()
        (optimizer := torch.optim.AdamW(model.parameters(), fused=False)).load_state_dict(saved)
        train(model, optimizer, x, 1)
        with torch.no_grad():
            model(x)

    assert peak_of(job) <= budget
    assert [each.data_ptr() for each in model.state_dict().values()] == addresses  # pinned where they lay
    assert all(each.is_cuda and on_host(each).is_pinned() for each in model.parameters())


def test_a_budget_keeps_the_frozen_weights_that_fit_and_gives_them_up_for_a_longer_batch():
    budget, kept = budget_of(640), []
    model = lowtide.apply_passes(large(48).requires_grad_(False), budget=budget, **OPTIONS).cuda()

    def job():
        for rows in (16, 16, 2048):
            model(torch.ones(rows, 2048, device="cuda", requires_grad=True)).backward()
            kept.append(kept_bytes(torch.device("cuda", 0)))

    assert peak_of(job) <= budget
    assert kept[0] == kept[1] > max(128 * MIB, kept[2])


def test_a_weight_that_another_tensor_shares_is_copied():
    model = Layers(2, 128)
    earlier = model.state_dict()
    lowtide.apply_passes(model, offload="weights", **OPTIONS).cuda()
    assert {x.data_ptr() for x in earlier.values()}.isdisjoint(x.data_ptr() for x in model.state_dict().values())


def test_a_driver_that_refuses_to_pin_in_place():
    model, runtime = Layers(2, 128), torch.cuda.cudart()
    address = model.layers[0].weight.data_ptr()
    torch.cuda.check_error(runtime.cudaHostRegister(address, 8, 0))  # a second registration fails
    with torch.no_grad():
        expected, storage = model.layers[0].weight.clone(), model.layers[0].weight.untyped_storage()
    lowtide.apply_passes(model, offload="weights", **OPTIONS).cuda()
    runtime.cudaHostUnregister(storage.data_ptr())
    assert on_host(model.layers[0].weight).is_pinned()
    assert torch.equal(on_host(model.layers[0].weight), expected)


@pytest.mark.values
@pytest.mark.parametrize("ram", [1 << 30, 0], ids=["pinned", "in files"])
def test_eagers_results(ram, monkeypatch):
    monkeypatch.setattr(homes, "spare_for_homes", lambda: ram)
    expected = Layers(5, 64)
    model = lowtide.apply_passes(copy.deepcopy(expected), offload=ALL, **OPTIONS)
    x = torch.randn(8, 64, device="cuda")
    for each in (expected, model):
        train(each.cuda(), torch.optim.AdamW(each.parameters(), eps=1e-4), x)
    assert isinstance(model.layers[0].weight.grad, Hosted)
    assert on_host(model.layers[0].weight.grad).is_pinned() == bool(ram)
    torch.testing.assert_close(model.cpu().state_dict(), expected.cpu().state_dict())
    assert type(model.layers[0].weight) is nn.Parameter


@pytest.mark.skipif(not state.is_active(), reason="it is about the stand-in")
def test_the_small_card_can_sort_an_embeddings_indices(tmp_path):
    (script := tmp_path / "sort.py").write_text("import torch; torch.zeros(1 << 16, device='cuda').sort()")
    subprocess.run([sys.executable, "-m", "tools.dry_gpu", "--card", "4090", script], check=True)
