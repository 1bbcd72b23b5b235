"""The wrapper for tensors on the host, on a CPU, where a home is a mapped file."""

import copy
import errno
import io
import os
import pickle
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import lowtide
from lowtide.hosting import homes
from lowtide.hosting.tensor import Hosted, bring_back, evicted, lent, on_host, send_to_host
from lowtide.measure.meter import working_bytes
from lowtide.policy import changed_policy

OPTIONS = {"executor": "aten", "strict": True, "offload": "weights"}
READS = {
    "matmul": lambda x: x.T @ x,
    "views": lambda x: x.t()[3:9, ::2].unsqueeze(0).expand(2, -1, -1) + 1,
    "split": lambda x: torch.cat(x.chunk(3)[::-1]),
    "reshape": lambda x: x.t().reshape(-1).cumsum(0),
    "bits": lambda x: x.view(torch.int32) & 255,
    "index": lambda x: x[torch.tensor([5, 1])],
    "item": lambda x: torch.tensor(x[2, 3].item()),
    "list": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.from_numpy(x.numpy().copy()),
    "cast": lambda x: x.double(),
    "lists": lambda x: torch.stack(torch._foreach_norm([x, x[1:], torch.ones(2)])),
    "inference": torch.inference_mode()(lambda x: nn.functional.linear(torch.ones(70), x[1:]).clone()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
}
WRITES = {
    "add": lambda x: x.add_(torch.arange(70.0)),
    "by rows": lambda x: x.lerp_(torch.ones_like(x), 0.5),
    "own operand": lambda x: x.mul_(x),
    "view": lambda x: x.t()[4].zero_(),
    "assign": lambda x: x.__setitem__((slice(2, 4), [1, 7]), 3.0),
    "out": lambda x: torch.mm(torch.ones(96, 2), torch.ones(2, 70), out=x),
    "copy": lambda x: x[:8].copy_(x[8:16]),
    "draw": lambda x: x.normal_(generator=torch.Generator().manual_seed(1)),
    "lists": lambda x: torch._foreach_addcmul_([x[:4], x[4:]], [x[:4], x[4:]], [x[:4], x[4:]], [0.5, 2.0]),
    "data": lambda x: setattr(x, "data", x.data[:80] * 2),
    "shape": lambda x: x.t_().unsqueeze_(0).add_(1),
}


@pytest.mark.parametrize("name", READS)
def test_any_read(name):
    plain = torch.randn(96, 70)
    result = READS[name](evicted(plain))
    assert type(result) is torch.Tensor
    assert torch.equal(result, READS[name](plain))


@pytest.mark.parametrize("name", WRITES)
def test_any_write(name):
    plain = torch.randn(96, 70)
    hosted, before = evicted(plain), plain.clone()
    loan = lent(hosted)
    with changed_policy(piece_bytes=2000):
        WRITES[name](plain), WRITES[name](hosted)
    assert isinstance(hosted, Hosted)
    assert torch.equal(hosted, plain)
    assert torch.equal(loan, before)


def tied():
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64), nn.Linear(64, 100, bias=False))
    model[2].weight = model[0].weight
    return model


def test_a_weight_keeps_its_identity_attributes_and_hooks():
    weight, seen = nn.Parameter(torch.randn(70, 70)), []
    weight.label = "kept"
    weight.register_hook(lambda _: seen.append("before"))
    weight.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    for move, kind in ((send_to_host, Hosted), (bring_back, nn.Parameter)):
        move(weight)
        weight.sum().backward()
        assert (type(weight), isinstance(weight, nn.Parameter), weight.label) == (kind, True, "kept")
    assert seen == ["before", "after"] * 2
    assert torch.equal(weight.grad, torch.full((70, 70), 2.0))


def test_a_weight_that_autograd_holds_stays_with_a_warning():
    model = tied()
    loss = model(torch.arange(4)).sum()
    with pytest.warns(lowtide.LowtideWarning, match="cannot go to the host"):
        lowtide.apply_passes(model, **OPTIONS)
    loss.backward()
    assert model[0].weight.grad is not None


def test_the_model_stays_a_model():
    expected = copy.deepcopy(model := tied())
    optimizer = torch.optim.SGD(lowtide.apply_passes(model, **OPTIONS).parameters())
    saved = model.state_dict()
    assert {type(each) for each in saved.values()} == {torch.Tensor}
    assert saved["0.weight"].data_ptr() == saved["2.weight"].data_ptr() != saved["1.weight"].data_ptr()
    torch.save(saved, file := io.BytesIO())
    assert b"lowtide" not in file.getvalue()
    torch.testing.assert_close(saved, expected.state_dict())
    for each in (model, expected):
        each.load_state_dict({name: 2 * value for name, value in saved.items()} if each is model else saved)
        each.double()
    assert model[0].weight is model[2].weight is optimizer.param_groups[0]["params"][0]
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(each[0].weight, Hosted)
        assert each[0].weight is each[2].weight
        torch.testing.assert_close(each.state_dict(), expected.state_dict())


def test_other_options_bring_the_weights_back():
    model = lowtide.apply_passes(lowtide.apply_passes(tied(), **OPTIONS), executor="aten")
    assert {type(each) for each in model.parameters()} == {nn.Parameter}


def test_a_write_through_a_checkpoint_is_seen():
    hosted = evicted(torch.zeros(70, 70))
    shown = on_host(hosted)
    loan = lent(hosted)
    shown += 1
    assert (hosted.sum(), loan.sum()) == (4900, 0)


def test_an_op_on_a_large_tensor_takes_only_a_piece():
    hosted = evicted(torch.zeros(1024, 1024))
    with changed_policy(piece_bytes=1 << 16):
        assert working_bytes(lambda: hosted.add_(hosted)) < hosted.nbytes / 8


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_home_leaves_the_process():
    def resident_kib():
        address, text = hosted.data_ptr(), Path("/proc/self/smaps").read_text()
        return int(re.search(rf"^{address:x}-.*?Rss: +(\d+)", text, re.S | re.M)[1])

    hosted = evicted(torch.ones(1 << 20))
    assert on_host(hosted).sum() == 1 << 20
    assert resident_kib() == 4096
    assert hosted.add_(1).sum() == 2 << 20
    assert resident_kib() == 0


def test_a_home_without_libc(monkeypatch):
    monkeypatch.setattr(homes, "_HAS_LIBC", False)  # as on Windows
    state = torch.randn(300, 70).T
    torch.testing.assert_close(on_host(evicted(state)), state, rtol=0, atol=0, check_stride=True)


def test_no_room_is_an_error_before_anything_moves(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=30 << 10))
    model = tied()
    with pytest.raises(lowtide.LowtideError, match=r"no room for 41\.0 KiB of weights: 30\.0 KiB in .* TMPDIR"):
        lowtide.apply_passes(model, **OPTIONS)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}


def fill_the_disk(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)


@pytest.mark.parametrize("moment", ["backward", "update"])
def test_a_disk_that_fills_later_changes_no_weight(moment, monkeypatch):
    expected = copy.deepcopy(model := tied())
    lowtide.apply_passes(model, **OPTIONS | {"offload": ["weights", "gradients", "optimizer"]})
    optimizer, loss = torch.optim.Adam(list(model.parameters())[::-1]), model(torch.arange(4)).sum()
    if moment == "update":
        loss.backward()
    fill_the_disk(monkeypatch)
    with pytest.raises(lowtide.LowtideError, match="No space left"):
        optimizer.step() if moment == "update" else loss.backward()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
