"""A compiled module as a node in the user's autograd graph."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.measure.meter import working_bytes
from tests.helpers import assert_same_as_eager


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(130, 130), nn.Linear(130, 400)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.body(x).tanh()), labels)


@pytest.fixture(params=["aten", "inductor"])
def executor(request):
    return request.param


@pytest.fixture
def data():
    return torch.randn(33, 130), torch.randint(400, (33,))


def assert_script_agrees(script, model, executor="aten"):
    compiled = lowtide.apply_passes(copy.deepcopy(model), executor=executor, shard_size=8, strict=True)
    results = [(script(each), [p.grad for p in each.parameters()]) for each in (compiled, model)]
    torch.testing.assert_close(*results)


def test_a_second_backward_through_a_kept_graph(data, executor):
    def script(model):
        loss = model(*data)
        first = torch.autograd.grad(3 * loss, model.parameters(), retain_graph=True)
        (-2 * loss).backward(retain_graph=True)
        loss.backward()
        return first

    assert_script_agrees(script, Net(), executor)


def test_a_second_backward_through_a_freed_graph_is_an_error(data):
    loss = lowtide.apply_passes(Net(), executor="aten", shard_size=8)(*data)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_dividing_the_loss_in_place(data):
    def script(model):
        loss = model(*data)
        loss /= 4
        loss.backward()
        return loss

    assert_script_agrees(script, Net())


def test_nothing_is_written_to_grad_before_backward_or_by_autograd_grad(data):
    def script(model):
        model(*data).backward()
        loss = model(*data)
        model.zero_grad(set_to_none=False)
        gradients = torch.autograd.grad(model(*data), model.parameters())
        assert not any(p.grad.any() for p in model.parameters())
        loss.backward(inputs=[model.head.weight])
        return gradients

    assert_script_agrees(script, Net())


def test_two_forwards_before_one_backward(data):
    assert_script_agrees(lambda model: (model(*data) * model(data[0] * 2, data[1])).backward(), Net())


def test_hooks_see_each_steps_own_gradient_while_accumulating(data):
    def script(model):
        seen = []
        model.body.weight.register_hook(lambda gradient: seen.append(gradient.clone()) or gradient * 2)
        model.head.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        for _ in range(3):
            model(*data).backward()
        return sorted(seen, key=len)

    assert_script_agrees(script, Net())


def test_accumulation_holds_no_second_set_of_gradients(executor):
    model, x = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(8))), torch.randn(4, 256)
    assert_script_agrees(lambda each: [each(x).sum().backward() for _ in range(3)], copy.deepcopy(model), executor)
    lowtide.apply_passes(model, executor=executor)
    for _ in range(2):
        model(x).sum().backward()
    assert working_bytes(lambda: model(x).sum().backward()) < 2.5 * model[0][0].weight.nbytes


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.first, self.second = (nn.Parameter(torch.zeros(5)) for _ in range(3))

    def forward(self, x):
        return (x * (self.shared + self.first)).sum(), (self.shared + self.second).sqrt().sum()


def test_an_unused_output_gives_no_nan_and_no_gradient(executor):
    def script(model):
        for _ in range(2):
            model(torch.arange(5.0))[0].backward()
        assert model.second.grad is None

    assert_script_agrees(script, TwoOutputs(), executor)


def test_a_weight_changed_before_backward_is_an_error_where_backward_needs_it(data):
    model = lowtide.apply_passes(Net(), executor="aten")
    loss = model(data[0].requires_grad_(), data[1])
    with torch.no_grad():
        model.body.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_output_may_be_changed_in_place(executor):
    class Exposed(nn.Linear):
        def forward(self, x):
            return super().forward(x).view(2, -1) + 1, x[1:]

    def script(model):
        x = torch.ones(4, 3)
        output, alias = model(x)
        output.relu_().sum().backward()
        alias.add_(1)
        return x

    assert_script_agrees(script, Exposed(3, 4), executor)


def test_backward_sees_a_buffer_as_forward_read_it(executor):
    class Drifting(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.register_buffer("scale", torch.arange(3.0))

        def forward(self, x):
            loss = (super().forward(x) * self.scale.clone()).square().sum()
            self.scale.add_(1)
            return loss

    assert_same_as_eager(Drifting(), torch.randn(4, 3), executor=executor)


def test_create_graph_says_to_wrap_the_whole_function(data):
    model = lowtide.apply_passes(Net(), executor="aten")
    with pytest.raises(RuntimeError, match="Wrap the whole function"):
        torch.autograd.grad(model(*data), model.parameters(), create_graph=True)


class Clipped(torch.autograd.Function):
    """Its backward is not linear, so no scale may be moved through it."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


def test_a_custom_function_with_a_nonlinear_backward(data):
    class Clipping(Net):
        def forward(self, x, labels):
            return F.cross_entropy(Clipped.apply(self.head(x)), labels)

    assert_same_as_eager(Clipping(), *data, executor="aten", shard_size=8, upstream=50.0)


def test_draws_are_eagers_even_when_one_is_unused(executor):
    class Noisy(nn.Linear):
        def forward(self, x):
            torch.rand(7)
            return F.dropout(super().forward(x + torch.randn_like(x)), 0.3).sum() * torch.rand(())

    assert_same_as_eager(Noisy(6, 6), torch.randn(5, 6), executor=executor)


def test_inside_the_users_checkpoint_with_an_output_unused():
    def script(model):
        for _ in range(2):
            sum(checkpoint(model, torch.arange(5.0) + shift, use_reentrant=False)[0] for shift in (0, 1)).backward()

    assert_script_agrees(script, TwoOutputs())


def test_a_buffer_updated_by_a_scatter_is_not_overwritten_by_backward(executor):
    class Queue(nn.Linear):
        def __init__(self):
            super().__init__(6, 6)
            self.register_buffer("recent", torch.ones(4, 6))

        def forward(self, x, rows):
            self.recent[rows] = x[:2]
            return (super().forward(x).tanh() * self.recent).sum()

    assert_same_as_eager(Queue(), torch.randn(4, 6), torch.tensor([0, 2]), executor=executor)
