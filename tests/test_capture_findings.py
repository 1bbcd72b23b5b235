"""Faults in capture that the fuzzer found, and the places where capture depends on where lowtide's files lie."""

import inspect

import pytest
import torch

import lowtide
from lowtide.capture.origins import is_the_users
from lowtide.demo import gpt
from lowtide.passes import schedule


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
