"""Faults in capture that the fuzzer found, and the places where capture depends on where lowtide's files lie."""

import inspect

import pytest
import torch

import lowtide
from lowtide.demo import gpt
from lowtide.origins import is_the_users
from lowtide.passes import schedule
from tests.helpers import assert_same_as_eager
from tests.scenarios import assert_plays_like_eager


@pytest.mark.parametrize("late", [0.5, 3, torch.tensor(0.5)], ids=["float", "int", "tensor"])
def test_a_new_input_after_a_scheduler_with_a_tensor_rate(late):
    def trained(prepare):
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([weight], lr=torch.tensor(0.25))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        @prepare
        def step(x, late):
            optimizer.zero_grad()
            loss = (weight * x).sum()
            loss.backward()
            optimizer.step()
            scheduler.step()
            return loss.detach() * late

        return [step(torch.ones(3), late * count) for count in (1, 2, 3)], weight

    torch.testing.assert_close(trained(lowtide.apply_passes(executor="aten", strict=True)), trained(lambda step: step))


def test_whose_file_it_is():
    for theirs in (torch.nn.Linear, lowtide.apply_passes, is_the_users, schedule):
        assert not is_the_users(inspect.getfile(theirs))
    assert is_the_users(__file__)
    assert is_the_users(inspect.getfile(gpt))


def test_an_error_in_the_first_trace_is_raised_as_eager_raises_it():
    """This needs `failed_before_running` to know the frames of Dynamo and of lowtide's wrappers."""
    product = lowtide.apply_passes(lambda a, b: a @ b, executor="aten")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as raised:
        product(torch.ones(2, 3), torch.ones(2, 3))
    assert type(raised.value) is RuntimeError


def test_an_output_whose_weights_were_updated_outlives_its_graph():
    def scenario(prepare):
        layer = torch.nn.Linear(3, 3)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

        @prepare
        def step(x):
            used, unused = layer(x.sin()), layer(layer(x))
            used.sum().backward()
            optimizer.step()
            assert layer.weight.sum().isfinite()
            return unused

        return step(torch.ones(2, 3)).detach(), layer.weight

    assert_plays_like_eager(scenario)


def with_token(hidden, mask, token):
    hidden = hidden * 2
    hidden[mask] = token
    return hidden.sin().sum()


@pytest.mark.parametrize("shape", [(4,), (1,), ()])
def test_a_weight_that_is_assigned_under_a_mask_stays_in_the_graph(shape):
    hidden, token = torch.randn(2, 3, 4, requires_grad=True), torch.randn(shape, requires_grad=True)
    report = assert_same_as_eager(with_token, hidden, hidden[..., 0] > 0, token, executor="aten")
    assert (len(report.plans), report.refusals) == (1, [])


def test_rows_that_are_assigned_under_a_mask_end_the_graph_at_their_line():
    hidden, rows = torch.randn(5, 4, requires_grad=True), torch.randn(2, 4, requires_grad=True)
    report = assert_same_as_eager(with_token, hidden, torch.arange(5) % 3 == 0, rows, executor="aten")
    (refusal,) = (each for each in report.refusals if "boolean mask" in each.reason)
    assert refusal.source.endswith(f"{with_token.__code__.co_firstlineno + 2}")
