"""A compiled module as a node in the user's autograd graph."""

import copy
import math
import threading
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.compat.dispatch import TorchDispatchMode
from lowtide.errors import LowtideWarning
from lowtide.measure.meter import working_bytes
from tests.helpers import assert_same_as_eager, fired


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


class Masked(Net):
    """Some rows are ignored and some are multiplied by 0, which an infinite gradient tells apart."""

    def forward(self, x, labels):
        ignored = labels.masked_fill(torch.arange(len(labels)) % 3 == 0, -100)
        losses = F.cross_entropy(self.head(F.dropout(self.body(x).relu(), 0.2)), ignored, reduction="none")
        return (losses * (torch.arange(len(labels)) % 4 > 0)).mean()


class Listed(nn.Linear):
    def forward(self, x, labels):
        parts = [super(Listed, self).forward(part).relu() for part in x.chunk(3)]
        return sum(part.square().sin().sum() for part in parts)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Masked, {"executor": "aten", "shard_size": 8}),
        (Masked, {"executor": "inductor", "shard_size": 8}),
        (lambda: Listed(130, 400), {"executor": "aten", "budget": "min", "disable": ["shard", "recompute"]}),
    ],
    ids=["shard", "generated", "stream"],
)
def test_a_deferred_gradient_that_is_not_finite_gives_eagers_nans_infinities_and_zeros(model, options):
    eager, x, labels = model(), torch.randn(900, 130), torch.randint(400, (900,))
    lean = lowtide.apply_passes(copy.deepcopy(eager), strict=True, **options)
    assert "defer_scale" in fired(lowtide.explain(lean, x.requires_grad_(), labels))

    def gradients(model, x, upstream):
        torch.manual_seed(1)
        return torch.autograd.grad(model(x, labels), [x, *model.parameters()], torch.tensor(upstream))

    spoilt = x.detach().index_fill(0, torch.tensor([0, 1]), math.inf).requires_grad_()
    for inputs, upstream in [(x, math.inf), (x, -math.inf), (x, math.nan), (x, 0.0), (spoilt, 0.0), (spoilt, 2.0)]:
        results = [gradients(each, inputs, upstream) for each in (lean, eager)]
        torch.testing.assert_close(*results, equal_nan=True, rtol=1e-3, atol=1e-3)


def test_a_gradient_that_is_not_finite_keeps_the_saving():
    head, x, labels = nn.Linear(16, 2000), torch.randn(1024, 16), torch.randint(2000, (1024,))
    loss_of = lowtide.apply_passes(lambda: F.cross_entropy(head(x), labels), executor="aten", strict=True)
    logits_bytes = 4 * 1024 * 2000
    for _ in range(2):
        peak = working_bytes(lambda: loss_of().backward(torch.tensor(math.inf)))
    assert peak < logits_bytes / 2


def test_a_gradient_that_is_not_finite_warns_if_the_forward_cannot_be_repeated(data, monkeypatch):
    monkeypatch.setattr(lowtide.errors, "_warned", set())
    head, shift = nn.Linear(130, 400), torch.randn(33, 4000)

    @lowtide.apply_passes(executor="aten", shard_size=8, strict=True)
    def loss_of(x, labels):
        return F.cross_entropy(head(x) + shift.view(33, 400, 10).sum(2), labels)

    loss = loss_of(*data)
    shift.zero_()
    with pytest.warns(LowtideWarning, match="not finite"):
        loss.backward(torch.tensor(math.inf))
    assert not head.weight.grad.isfinite().any()


class TwoHeads(Net):
    def forward(self, x, labels):
        hidden = checkpoint(lambda x: F.dropout(self.body(x), 0.2).tanh(), x, use_reentrant=False)
        return F.cross_entropy(self.head(hidden), labels), hidden.sum(1)[:3]


def under_vmap(outputs, weights, tangents):
    return torch.vmap(lambda *each: torch.autograd.grad(outputs, weights, each, retain_graph=True))(*tangents)


def batched(outputs, weights, tangents):
    return torch.autograd.grad(outputs, weights, tangents, is_grads_batched=True, retain_graph=True)


@pytest.mark.parametrize(
    ("differentiate", "executor"), [(batched, "aten"), (batched, "inductor"), (under_vmap, "aten")]
)
def test_a_batch_of_gradients(differentiate, executor, data):
    eager, tangents = TwoHeads(), [torch.tensor([1.0, -2.0, 0.0, 0.5]), torch.randn(4, 3)]
    lean = lowtide.apply_passes(copy.deepcopy(eager), executor=executor, shard_size=8, strict=True)
    for count in (1, 2) if executor == "aten" else (1,):
        torch.manual_seed(1)
        got = differentiate(lean(*data)[:count], list(lean.parameters()), tangents[:count])
        torch.manual_seed(1)
        outputs, items = eager(*data)[:count], zip(*tangents[:count], strict=True)
        each = [torch.autograd.grad(outputs, eager.parameters(), item, retain_graph=True) for item in items]
        torch.testing.assert_close(list(got), [torch.stack(parts) for parts in zip(*each, strict=True)])


def test_a_vectorised_jacobian_and_nested_vmaps(data):
    def script(model):
        jacobian = torch.autograd.functional.jacobian(lambda x: model(x, data[1]), data[0], vectorize=True)
        loss = model(*data)
        nested = torch.vmap(lambda row: under_vmap([loss], [model.head.bias], [row]), in_dims=1)
        return jacobian, nested(torch.arange(6.0).view(2, 3))

    assert_script_agrees(script, Net())


class SlowAdditions(TorchDispatchMode):
    """Between reading `total` and writing it, an addition waits for another thread to have read it too."""

    def __init__(self, total, barrier):
        super().__init__()
        self.total, self.barrier = total, barrier

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.add_.Tensor or args[0].data_ptr() != self.total.data_ptr():
            return func(*args, **kwargs or {})
        result = args[0] + args[1]
        with suppress(threading.BrokenBarrierError):  # under a lock the other never comes
            self.barrier.wait(0.5)
        return args[0].copy_(result)


@pytest.mark.parametrize("other", ["compiled", "eager"])
def test_two_threads_add_into_one_gradient(other):
    layer, x = nn.Linear(130, 130, bias=False), torch.randn(3, 130)

    def loss_of(x):
        return layer(x).tanh().sum()

    lean = lowtide.apply_passes(loss_of, executor="aten", strict=True)
    for _ in range(2):
        lean(x).backward()
    expected, barrier = 2 * layer.weight.grad, threading.Barrier(2)

    def backward(loss):
        with SlowAdditions(layer.weight.grad, barrier):
            loss.backward()

    losses = lean(x), (lean if other == "compiled" else loss_of)(x)
    threads = [threading.Thread(target=backward, args=(loss,)) for loss in losses]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(layer.weight.grad, expected)
