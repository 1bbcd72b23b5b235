"""Streaming beyond the golden cases: its growth with the list, its front ends, and functions that differentiate."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.execute import generated as kernels
from lowtide.measure.meter import working_bytes
from tests.helpers import assert_same_as_eager, fired

STREAM_ONLY = {"disable": ["shard", "recompute"], "strict": True}


class Listed(nn.Module):
    def __init__(self, classes=5):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 256), nn.Tanh(), nn.Linear(256, classes))

    def forward(self, batches):
        return torch.stack([F.cross_entropy(self.net(x), y) for x, y in batches]).mean()


def batches(count, rows=256, dtype=torch.float32):
    return [(torch.randn(rows, 6, dtype=dtype), torch.randint(5, (rows,))) for _ in range(count)]


def peak(model, data):
    def step():
        model(data).backward()
        model.zero_grad()

    step()
    return working_bytes(step)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_list():
    few, many = (peak(lowtide.apply_passes(Listed(), executor="aten", **STREAM_ONLY), batches(n)) for n in (8, 80))
    assert many < 1.1 * few


def test_equal_terms_share_one_body():
    compiled = []
    for count in (3, 9):
        kernels._shared.clear()
        before = kernels.counts["compiled"]
        assert "stream" in fired(assert_same_as_eager(Listed(), batches(count, rows=2048), **STREAM_ONLY))
        compiled.append(kernels.counts["compiled"] - before)
    assert compiled[1] <= compiled[0] <= 3


def test_through_the_backend():
    model, data = Listed(), batches(6)
    compiled = torch.compile(model, backend="lowtide", options={"executor": "aten", **STREAM_ONLY})
    assert peak(compiled, data) < peak(model, data) / 2


def test_a_shared_trunk_and_inputs_that_need_gradients():
    class Conditioned(Listed):
        def forward(self, data, context):
            shift = context.sin().mean(0)
            return super().forward([(x + shift, y) for x, y in data]).sqrt() + self.net[0].weight.square().sum()

    data = [(x.requires_grad_(), y) for x, y in batches(4, dtype=torch.float64)]
    context = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)
    assert "stream" in fired(
        assert_same_as_eager(Conditioned().double(), data, context, executor="aten", **STREAM_ONLY)
    )


def test_a_late_divisor_of_zero_leaves_finite_gradients_finite():
    class Masked(Listed):
        def forward(self, data):
            kept = [(z := self.net(x), z[:, 0] > 100) for x, _ in data]
            return sum(torch.where(mask, z.sum(1), 0).sum() for z, mask in kept) / sum(mask.sum() for _, mask in kept)

    assert "stream" in fired(assert_same_as_eager(Masked(), batches(4), executor="aten", **STREAM_ONLY))


def test_coupled_terms_are_refused_with_the_users_line():
    class Coupled(Listed):
        def forward(self, data):
            return torch.cat([self.net(x) for x, _ in data]).logsumexp(0).sum()

    report = assert_same_as_eager(Coupled().double(), batches(4, dtype=torch.float64), executor="aten", **STREAM_ONLY)
    (refusal,) = report.refusals
    assert "coupled through logsumexp" in refusal.reason
    assert "test_stream.py:" in refusal.source


def by_backward(model, weights, vector, data):
    model.zero_grad()
    model(data).backward()
    return [weight.grad for weight in weights.values()]


def hessian_by_autograd(model, weights, vector, data):
    gradient = torch.autograd.grad(model(data), list(weights.values()), create_graph=True)
    return [g.detach() for g in gradient], torch.autograd.grad(gradient, list(weights.values()), list(vector.values()))


def detached(weights):
    return {name: weight.detach() for name, weight in weights.items()}


def by_func_grad(model, weights, vector, data):
    return torch.func.grad_and_value(lambda w: torch.func.functional_call(model, w, (data,)))(detached(weights))


def hessian_by_jvp(model, weights, vector, data):
    gradient = torch.func.grad(lambda w: torch.func.functional_call(model, w, (data,)))
    return torch.func.jvp(gradient, (detached(weights),), (vector,))


def hessian_by_vjp_and_vmap(model, weights, vector, data):
    gradient = torch.func.grad(lambda w: torch.func.functional_call(model, w, (data,)))
    return torch.vmap(torch.func.vjp(gradient, detached(weights))[1])(
        {k: torch.stack([v, -v]) for k, v in vector.items()}
    )


DIFFERENTIATING = [by_backward, hessian_by_autograd, by_func_grad, hessian_by_jvp, hessian_by_vjp_and_vmap]


def arguments(model, data):
    weights = dict(model.named_parameters())
    return model, weights, {name: torch.randn_like(weight) for name, weight in weights.items()}, data


@pytest.mark.parametrize("function", DIFFERENTIATING)
def test_a_function_that_differentiates_is_streamed_with_one_forward_per_batch(function):
    args = arguments(Listed().double(), batches(4, dtype=torch.float64))
    compiled = lowtide.apply_passes(function, executor="aten", **STREAM_ONLY)
    torch.testing.assert_close(compiled(*args), function(*args))
    report = lowtide.explain(compiled, *args)
    assert [op.name for plan in report.plans for op in plan.graph.ops].count("_log_softmax") == 4
    assert working_bytes(lambda: compiled(*args)) < working_bytes(lambda: function(*args)) / 2


@pytest.mark.parametrize("function", [hessian_by_autograd, hessian_by_jvp])
def test_a_curvature_product_never_holds_the_whole_logits(function):
    model = Listed(classes=1000)
    model.net = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1000))
    args = arguments(model.double(), batches(1, rows=1000, dtype=torch.float64))
    compiled = lowtide.apply_passes(function, executor="aten", shard_size=32, strict=True)
    torch.testing.assert_close(compiled(*args), function(*args))
    assert working_bytes(lambda: compiled(*args)) < 8 * 1000 * 1000 / 2
