"""A step writes to a weight before it has read everything else, which must not show through shared memory."""

import pytest
import torch
from torch import nn

from tests.scenarios import assert_plays_like_eager

pytestmark = pytest.mark.filterwarnings("ignore:lowtide. the graph writes to a tensor that shares")


def tie(model):
    model[4].weight.data = model[2].weight.data


def tie_transposed(model):
    model[4].weight.data = model[2].weight.data.t().contiguous().t()
    model[2].weight.data = model[4].weight.data.t()


@pytest.mark.parametrize(("change", "moment"), [(tie, 0), (tie, 1), (tie_transposed, 1)])
def test_weights_that_are_tied_through_their_data(change, moment):
    def scenario(prepare):
        model = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(160, 160, bias=False), nn.Tanh())))
        optimizer = torch.optim.SGD(model.parameters(), 20.0)

        @prepare
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for index in range(2):
            if index == moment:
                change(model)
            step(torch.randn(8, 160))
        return list(model.parameters())

    assert_plays_like_eager(scenario)


@pytest.mark.filterwarnings("error::lowtide.LowtideWarning")
def test_weights_side_by_side_in_one_buffer_keep_their_plan():
    def scenario(prepare):
        layer = nn.Linear(4, 4)
        optimizer = prepare(torch.optim.SGD(layer.parameters(), 0.1))
        for _ in range(2):
            layer(torch.ones(4)).square().sum().backward()
            optimizer.step()
            nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(layer.parameters()), layer.parameters())
        return list(layer.parameters())

    assert_plays_like_eager(scenario)


def test_a_numpy_array_sees_a_write_to_its_tensor():
    def scenario(prepare):
        total = torch.ones(4)
        array = total.numpy()

        def add(x):
            total.add_(x)
            return torch.from_numpy(array) * 2

        return prepare(add)(torch.arange(4.0)), total

    assert_plays_like_eager(scenario)


def subtract_from_data(weight):
    weight.data.sub_(0.5)


def assign_data(weight):
    weight.data = weight.data - 0.5


@pytest.mark.parametrize("update", [subtract_from_data, assign_data])
def test_a_pending_backward_runs_after_a_write_through_data(update):
    def scenario(prepare):
        weight, x = nn.Parameter(torch.randn(4)), torch.randn(4, requires_grad=True)
        loss = (weight * x).sum()
        prepare(update)(weight)
        loss.backward()
        return weight, x.grad

    assert_plays_like_eager(scenario)
