"""What libraries for distributed training do to a model's weights, played in one process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide


class Head(nn.Linear):
    def __init__(self):
        super().__init__(32, 1000, bias=False)

    def forward(self, hidden, target):
        logits = super().forward(hidden)
        return F.cross_entropy(logits, target), logits


def batch():
    return torch.randn(100, 32), torch.randint(1000, (100,))


def test_a_weight_may_be_freed_and_gathered_again_while_logits_wait():
    eager, inputs = Head(), batch()
    model = lowtide.apply_passes(copy.deepcopy(eager), executor="aten", shard_size=30, strict=True)
    for _ in range(2):
        logits = model(*inputs)[1]
        assert type(logits) is not torch.Tensor
        model.weight.untyped_storage().resize_(0)
        model.weight.untyped_storage().resize_(eager.weight.nbytes)
        model.weight.data.copy_(2 * eager.weight)
        torch.testing.assert_close(logits, eager(*inputs)[1])
        eager.weight.data.mul_(2)


@pytest.mark.parametrize("whole", [False, True], ids=["model", "step"])
@pytest.mark.parametrize("register", ["register_prehook", "register_hook"])
def test_a_hook_on_the_accumulating_node_sees_every_gradient(register, whole):
    def gradients_seen(prepare):
        torch.manual_seed(0)
        model, seen = Head(), []
        node = torch.autograd.graph.get_gradient_edge(model.weight).node
        getattr(node, register)(lambda *given: seen.append(given[-1][0].clone()))

        def step(*inputs):
            model(*inputs)[0].backward()

        run = prepare(step) if whole else prepare(model) and step
        for _ in range(2):
            run(*batch())
        return seen

    ours = gradients_seen(lambda target: lowtide.apply_passes(target, executor="aten", strict=True))
    assert len(ours) == 2
    torch.testing.assert_close(ours, gradients_seen(lambda target: target))


def test_a_hook_that_breaks_the_graph_in_a_loop_is_reported():
    layers, head = [nn.Linear(32, 32), nn.Linear(32, 32)], Head()
    layers[1].register_forward_pre_hook(torch.compiler.disable(lambda *_: None))

    def forward(hidden, target):
        for layer in layers:
            hidden = layer(hidden)
        return head(hidden, target)[0]

    compiled, inputs = lowtide.apply_passes(forward, executor="aten", strict=True), batch()
    torch.testing.assert_close(compiled(*inputs), forward(*inputs))
    (refusal,) = (each for each in lowtide.explain(compiled, *inputs).refusals if "inside a loop" in each.reason)
    assert refusal.source.endswith(f"test_wrappers.py:{forward.__code__.co_firstlineno + 2}")
