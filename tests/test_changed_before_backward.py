"""Tensors that the caller changes between forward and backward: eager's gradients, or eager's error."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.measure.meter import working_bytes
from tests.helpers import fired

CHANGES = {
    "in place": lambda tensor: tensor.detach().add_(1),
    "data": lambda tensor: tensor.data.add_(1),
    "new data": lambda tensor: setattr(tensor, "data", tensor.data + 1),
    "numpy": lambda tensor: tensor.detach().numpy().__iadd__(1),
}


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(600, 8)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(3)
        )
        self.register_buffer("positions", torch.randn(4000, 8))

    def forward(self, tokens, shift):
        x = self.table(tokens) + self.positions[: len(tokens)] + shift
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean(), x.tanh()


UNREAD = {
    "bias": lambda model, shift: model.layers[0][1].bias,
    "norm's bias": lambda model, shift: model.layers[1][0].bias,
    "table": lambda model, shift: model.table.weight,
    "buffer": lambda model, shift: model.positions,
    "input": lambda model, shift: shift,
}


def outcome(loss, weights):
    try:
        return torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return None


def assert_same_outcome(script, lean, eager):
    got, expected = script(lean), script(eager)
    assert (got is None) == (expected is None)
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("output", [0, 1], ids=["planned", "unplanned"])
def test_what_backward_recomputes_comes_from_forwards_values(output):
    eager, tokens, shift = Deep(), torch.randint(600, (500,)), torch.randn(500, 8)
    lean = lowtide.apply_passes(copy.deepcopy(eager), executor="aten", budget="min", strict=True)
    assert "recompute" in fired(lowtide.explain(lean, tokens, shift))
    for pick in UNREAD.values():
        for change in CHANGES.values():
            own = {model: shift.clone() for model in (lean, eager)}

            def script(model, pick=pick, change=change, own=own):
                loss = model(tokens, own[model])[output].sum()
                before = pick(model, own[model]).detach().clone()
                change(pick(model, own[model]))
                gradients = outcome(loss, list(model.parameters()))
                pick(model, own[model]).data.copy_(before)
                return gradients

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(lowtide.runtime.program.Program, "saw_tangents", lambda *_: None)  # it stays unplanned
                assert_same_outcome(script, lean, eager)


def test_a_fused_optimizer_steps_the_biases():
    eager, inputs = Deep(), (torch.randint(600, (500,)), torch.randn(500, 8))
    lean = lowtide.apply_passes(copy.deepcopy(eager), executor="aten", budget="min", strict=True)

    def script(model):
        biases = [layer[1].bias for layer in model.layers]
        for bias in biases:
            bias.grad = torch.ones_like(bias)
        loss = model(*inputs)[0]
        torch.optim.Adam(biases, lr=1.0, fused=True).step()
        return outcome(loss, list(model.parameters()))

    assert_same_outcome(script, lean, eager)


@pytest.mark.parametrize("change", ["in place", "data"])
def test_generated_kernels_keep_the_users_own_copy(change):
    def loss_of(weight, x):
        return (weight * x.clone()).sin().sum()

    def script(function):
        torch.manual_seed(1)
        weight, x = torch.randn(20, 20, requires_grad=True), torch.randn(20, 20)
        loss = function(weight, x)
        CHANGES[change](x)
        return outcome(loss, [weight])

    assert_same_outcome(script, lowtide.apply_passes(loss_of, strict=True), loss_of)


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.teacher = nn.Linear(16, 300), nn.Linear(16, 300).requires_grad_(False)

    def forward(self, x, teachers_x, labels):
        logits, hidden = self.head(x.sigmoid()), x.exp()
        soft = F.cross_entropy(logits, self.teacher(teachers_x).softmax(1))
        return soft + F.cross_entropy(logits, labels) + (hidden * 2).mean(), hidden, x.tanh()


@pytest.mark.parametrize("disable", [[], ["defer_scale", "defer_output"]])
def test_a_sharded_loss_raises_where_eager_does_and_only_there(disable):
    eager = Distilled()
    lean = lowtide.apply_passes(copy.deepcopy(eager), executor="aten", shard_size=8, disable=disable, strict=True)
    raised = set()
    for name in ("head", "bias", "teacher", "teacher's input", "labels", "saved output", "unused output"):

        def script(model, name=name):
            torch.manual_seed(1)
            x, teachers_x, labels = (
                torch.randn(40, 16, requires_grad=True),
                torch.randn(40, 16),
                torch.randint(9, (40,)),
            )
            loss, hidden, unused = model(x, teachers_x, labels)
            tensors = {
                "head": model.head.weight,
                "bias": model.head.bias,
                "teacher": model.teacher.weight,
                "teacher's input": teachers_x,
                "labels": labels,
                "saved output": hidden,
                "unused output": unused,
            }
            tensors[name].detach().mul_(2)
            gradients = outcome(loss, [x, *model.head.parameters()])
            raised.update([] if gradients else [name])
            return gradients

        assert_same_outcome(script, lean, eager)
    assert raised == {"head", "labels", "saved output"}


def test_a_saved_tensor_hook_turns_the_check_off_as_in_eager():
    def script(model):
        torch.manual_seed(1)
        x = torch.randn(40, 16, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            loss = model(x, torch.randn(40, 16), torch.randint(9, (40,)))[0]
        model.head.weight.detach().mul_(2)
        return torch.autograd.grad(loss, [x, *model.head.parameters()])

    eager = Distilled()
    assert_same_outcome(script, lowtide.apply_passes(copy.deepcopy(eager), executor="aten", shard_size=8), eager)


def test_the_copies_are_in_the_predicted_peak():
    model, inputs = Distilled(), (torch.randn(40, 16), torch.randn(40, 16), torch.randint(9, (40,)))
    lowtide.apply_passes(model, executor="aten", shard_size=8, disable=["defer_scale"], strict=True)
    graph = lowtide.explain(model, *inputs).plans[0]

    def step():
        model(*inputs)[0].backward()
        model.zero_grad()

    step()
    assert any(op.name == "clone" and op.args[0] in graph.graph.inputs for op in graph.graph.ops)
    assert working_bytes(step) <= graph.estimate.working + 1024
