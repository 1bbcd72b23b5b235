"""The check that most tests rest on fails when it should."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import assert_prepared_same_as_eager


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head, self.unused = nn.BatchNorm1d(8), nn.Linear(8, 50), nn.Linear(1, 1)

    def forward(self, x, target):
        logits = self.head(F.dropout(self.norm(x))).float()
        return {"logits": logits, "loss": F.cross_entropy(logits, target)}


def check(prepare):
    x, target = torch.randn(32, 8, requires_grad=True), torch.randint(50, (32,))
    return assert_prepared_same_as_eager(prepare, Net(), (x,), {"target": target}, 0.37)


def test_a_faithful_compiler_passes():
    def prepare(model):
        model.compile(backend="aot_eager")
        return model

    model, (x,), _ = check(prepare)
    assert x.grad is not None
    assert model.unused.weight.grad is None


BUGS = {
    r"head\.bias\.grad": lambda model: model.head.bias.register_hook(torch.neg),
    r"input\[0\]\.grad": lambda model: model.norm.register_full_backward_hook(lambda _, grads, __: (grads[0] * 0,)),
    r"norm\.running_mean": lambda model: setattr(model.norm, "momentum", 0.2),
    r"unused\.bias\.grad": lambda model: setattr(model.unused.bias, "grad", torch.zeros(1)),
    r"output\.logits": lambda model: model.register_forward_hook(lambda _, __, out: out | {"logits": -out["logits"]}),
}


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_named(name):
    def prepare(model):
        BUGS[name](model)
        return model

    with pytest.raises(AssertionError, match=name):
        check(prepare)
