"""Updates whose numbers change, and updates in stretches, on a device."""

import pytest
import torch
from torch import nn

from golden.optimizers import Averaging, Distance
from tests.training import compiled, decaying


@pytest.mark.values
@pytest.mark.parametrize("kind", [Averaging, Distance])
def test_an_update_is_eagers(kind):
    def trained(prepare):
        weight = nn.Parameter(start.cuda())
        optimizer = prepare(kind([weight]))
        schedule = decaying(optimizer)
        for gradient in gradients:
            weight.grad = gradient.cuda()
            optimizer.step()
            schedule.step()
        return weight, optimizer.state[weight]

    start, *gradients = torch.randn(5, 16, 16)
    torch.testing.assert_close(trained(compiled), trained(lambda optimizer: optimizer))
