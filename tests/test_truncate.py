"""`truncated_backward` against plain backpropagation and against a loop written by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.measure.meter import working_bytes

STEPS, BATCH, WIDTH = 11, 3, 4


def truncated_backward(*args, **kwargs):
    return lowtide.truncated_backward(*args, **{"executor": "aten", "strict": True, **kwargs})


class Tagger(nn.Module):
    def __init__(self, classes=13):
        super().__init__()
        self.encoder, self.lstm, self.head = nn.Linear(WIDTH, WIDTH), nn.LSTM(WIDTH, WIDTH), nn.Linear(WIDTH, classes)
        self.double()

    def forward(self, x, target, state, memory=0):
        hidden, state = self.lstm(x, state)
        loss = F.cross_entropy(self.head(hidden + memory).flatten(0, 1), target.flatten())
        return loss, state, {"tokens": (target != -100).sum(), "windows": 1}


def data(steps=STEPS, batch=BATCH):
    return torch.randn(steps, batch, WIDTH, dtype=torch.float64), torch.randint(13, (steps, batch))


def encode(model, x):
    """A sequence, a first state and a context that all hang on one graph."""
    encoded = model.encoder(x).tanh()
    return encoded, (encoded[:1].sin(), encoded[-1:].cos()), encoded.mean(0)


def assert_same_gradients(model, eager):
    gradients = [{name: p.grad for name, p in each.named_parameters()} for each in (model, eager)]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("window", [STEPS, 1000])
def test_one_window_is_plain_backpropagation(window):
    model, (x, target) = Tagger(), data()
    eager = copy.deepcopy(model)
    encoded, state, memory = encode(eager, x)
    loss, final, _ = eager(encoded, target, state, memory)
    loss.backward()

    encoded, state, memory = encode(model, x)
    result = truncated_backward(model, encoded, target, window=window, state=state, context={"memory": memory})
    torch.testing.assert_close((result.loss, result.state), (loss, final))
    assert_same_gradients(model, eager)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_windows_match_a_loop_written_by_hand(reduction):
    model, (x, target) = Tagger(), data()
    target[:2, 1] = -100
    if reduction == "mean":
        target[4:8] = -100  # a window whose mean is NaN
    eager, total, tokens = copy.deepcopy(model), 0, (target != -100).sum()
    encoded, state, memory = encode(eager, x)
    for part, labels in zip(encoded.split(4), target.split(4), strict=True):
        loss, state, statistics = eager(part, labels, state, memory)
        if statistics["tokens"]:
            total += loss * statistics["tokens"] / tokens if reduction == "mean" else loss
        state = tuple(tensor.detach() for tensor in state)
    (-8 * total).backward()

    encoded, first, memory = encode(model, x)
    result = truncated_backward(
        model,
        encoded,
        target,
        window=4,
        state=first,
        context={"memory": memory},
        reduction=reduction,
        count=lambda _, labels: (labels != -100).sum(),
        backward=lambda loss: (-8 * loss).backward(),
        shard_size=5,
    )
    torch.testing.assert_close((result.loss, result.state), (total, state))
    assert result.statistics == {"tokens": tokens, "windows": 3}
    assert result.count == tokens
    assert not any(tensor.requires_grad for tensor in (result.loss, *result.state))
    assert_same_gradients(model, eager)


def test_time_on_another_axis_and_evaluation_without_gradients():
    weight, x = torch.tensor(2.0, requires_grad=True), torch.arange(10.0).view(2, 5)

    def step(part, state):
        return (weight * part).mean(), state + part.sum(1)

    with torch.no_grad():
        result = truncated_backward(step, x, window=2, dim=1, state=torch.zeros(2))
    torch.testing.assert_close((result.loss, result.state), (2 * x.mean(), x.sum(1)))
    assert result.statistics is None
    assert weight.grad is None


def test_a_window_never_holds_its_logits():
    model, (x, target) = Tagger(classes=2000), data(steps=32, batch=32)
    peak = working_bytes(lambda: truncated_backward(model, x, target, window=16, shard_size=16))
    assert peak < 16 * 32 * 2000 * 8 / 2


class Box:
    def __init__(self, tensor):
        self.tensor = tensor


ONES = torch.ones(6, 2, requires_grad=True)
BAD_INPUT = {
    "at least 1, not 0": {"window": 0},
    "at least 1, not 2.5": {"window": 2.5},
    "'mean' or 'sum', not 'max'": {"reduction": "max"},
    "one length along dim 0": {"sequences": (ONES, ONES[1:])},
    "one length along dim 2": {"dim": 2},
    "are empty": {"sequences": (ONES[:0],)},
    "one or more tensors": {"sequences": ([1, 2],)},
    "must be a scalar, but has shape": {"step": lambda x, state: (x * 2, state)},
    "must return \\(loss, state\\)": {"step": lambda x, state: x.sum()},
    "held in a Box": {"step": lambda x, state: (x.sum(), Box(x))},
    "a count of 0": {"count": lambda x: 0},
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input(message):
    call = {"step": lambda x, state: (x.sum(), state), "sequences": (ONES,), "window": 2, **BAD_INPUT[message]}
    with pytest.raises((ValueError, TypeError), match=message):
        truncated_backward(call.pop("step"), *call.pop("sequences"), **call)
