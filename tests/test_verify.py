"""`verify` accepts a right step, leaves everything as it was, and pins a planted bug on its tensor and pass."""

import copy
import random
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.measure.state import SavedState
from tests import planted

OPTIONS = {"executor": "aten", "strict": True}
STEPS_TAKEN = 0


class Net(nn.Module):
    def __init__(self, classes=1000):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.head = nn.Linear(8, classes)

    def forward(self, x, target):
        return F.cross_entropy(self.head(self.body(x)), target)


def data(rows=200):
    return torch.randn(rows, 8), torch.randint(1000, (rows,))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_module_is_compared_and_measured():
    result = lowtide.verify(lowtide.apply_passes(Net(), shard_size=16, **OPTIONS), *data())
    assert result.eager_peak > 2 * 200 * 1000 * 4
    assert result.peak < result.eager_peak / 4
    assert "The same as eager" in str(result)
    assert "shard" in str(result)


def test_a_whole_step_leaves_everything_as_it_was():
    model, history, args = Net(), [], data()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(x, target):
        global STEPS_TAKEN
        STEPS_TAKEN += 1
        optimizer.zero_grad()
        loss = model(x * random.random(), target)
        loss.backward()
        optimizer.step()
        schedule.step()
        history.append(loss.item())
        return loss

    def state():
        gradients = [parameter.grad for parameter in model.parameters()]
        numbers = STEPS_TAKEN, history, schedule.get_last_lr(), optimizer.param_groups[0]["lr"], random.getstate()[1]
        return model.state_dict(), gradients, optimizer.state_dict()["state"], torch.get_rng_state(), numbers

    step(*args)
    before, addresses = copy.deepcopy(state()), [parameter.data_ptr() for parameter in model.parameters()]
    assert lowtide.verify(lowtide.apply_passes(step, **OPTIONS), *args).report.plans
    assert_equal(state(), before)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


def test_an_optimizer_gains_no_state():
    model = Net()
    model(*data()).backward()
    optimizer = lowtide.apply_passes(torch.optim.AdamW(model.parameters()), **OPTIONS)
    before = copy.deepcopy(model.state_dict())
    assert lowtide.verify(optimizer).compared > 3 * len(list(model.parameters()))
    assert not optimizer.state
    assert_equal(model.state_dict(), before)


def through_the_backend(model):
    return torch.compile(model, backend="lowtide", options=OPTIONS | {"shard_size": 16})


def as_a_module(model):
    return lowtide.apply_passes(model, shard_size=16, **OPTIONS)


def as_a_script(model):
    return as_a_module(torch.jit.script(model))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("prepare", [as_a_module, through_the_backend, as_a_script])
def test_a_planted_bug_is_pinned_on_its_tensor_and_its_pass(monkeypatch, prepare):
    planted.drop_the_last_shard(monkeypatch)
    model = prepare(Net())
    with pytest.raises(lowtide.MismatchError, match=r"(?s)head\.weight\.grad: .*disable=\['shard'\]") as caught:
        lowtide.verify(model, *data())
    assert caught.value.at_fault == ["shard"]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_fault_outside_the_passes_is_not_blamed_on_one():
    def two_faced(x):
        return x.sin() if torch.compiler.is_dynamo_compiling() else x.cos()

    with pytest.raises(lowtide.MismatchError, match=r"(?s)output: .*x\.grad: .*in capturing") as caught:
        lowtide.verify(lowtide.apply_passes(two_faced, **OPTIONS), torch.randn(9, requires_grad=True).clone())
    assert caught.value.at_fault == []


def test_a_step_that_does_not_repeat_is_refused_but_a_clock_is_ignored():
    numbers = iter(range(100))
    with pytest.raises(lowtide.LowtideError, match=r"does not repeat.*output"):
        lowtide.verify(lambda x: x + next(numbers), torch.ones(3))
    timed = lowtide.apply_passes(lambda x: (x.sin(), time.perf_counter_ns()), **OPTIONS)
    assert lowtide.verify(timed, torch.randn(9)).report.plans


def test_the_steps_own_error_is_raised_and_its_changes_undone():
    model, (x, target) = Net(), data()
    with pytest.raises(IndexError, match="out of bounds"):
        lowtide.verify(model, x, target + 1000)
    assert model.body[1].num_batches_tracked == 0
    with pytest.raises(TypeError, match="not a str"):
        lowtide.verify("model")


def test_an_expanded_tensor_is_put_back():
    row = torch.ones(1, 4)
    state = SavedState({"rows": row.expand(3, 4)})
    row.add_(1)
    state.restore()
    assert torch.equal(row, torch.ones(1, 4))
