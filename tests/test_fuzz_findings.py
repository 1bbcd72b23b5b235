"""One test for each kind of fault that the fuzzer or a differential test has found."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import lowtide
from lowtide.execute import driver
from lowtide.graph.ir import Graph
from lowtide.options import Options
from lowtide.search.planner import plan
from tests.helpers import assert_same_as_eager
from tests.test_accumulate import Cube
from tests.test_truncate import Tagger
from tests.test_truncate import data as tagged_steps


def test_a_write_to_a_float64_scalar_is_kept():
    total = torch.zeros((), dtype=torch.float64)

    @lowtide.apply_passes(executor="aten", strict=True)
    def add(x):
        total.add_(x.sum())

    add(torch.ones(3))
    add(torch.ones(3))
    assert total == 6


def test_a_second_derivative_through_a_custom_function():
    @lowtide.apply_passes(executor="aten")
    def curvature(x):
        (slope,) = torch.autograd.grad((Cube.apply(x) + x * x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0]

    x = torch.randn(5, requires_grad=True)
    torch.testing.assert_close(curvature(x), 6 * x + 2)
    assert not [each for each in lowtide.explain(curvature, x).refusals if each.rule == "capture"]


def test_the_loss_after_a_recurrent_layer_is_sharded():
    report = assert_same_as_eager(Tagger(), *tagged_steps(), None, executor="aten", shard_size=5)
    assert "shard" in {rewrite.rule for rewrite in report.rewrites}
    assert not any("sigmoid" in op.name for plan in report.plans for op in plan.unrewritten.ops)


def test_an_output_on_demand_can_be_read_after_a_graph_break():
    read = torch.compiler.disable(lambda logits: logits[1:].mT.cos(), recursive=False)

    def loss_and_logits(x, weight):
        logits = x @ weight
        return logits.logsumexp(-1).mean(), read(logits)

    x, weight = torch.randn(9, 2).double(), torch.randn(2, 50).double().requires_grad_()
    report = assert_same_as_eager(loss_and_logits, x, weight, executor="aten", shard_size=4)
    assert "defer_output" in {rewrite.rule for rewrite in report.rewrites}
    assert len(report.plans) == 1  # lowtide's own code was not traced


def test_a_graph_with_nothing_to_compute():
    planned = plan(Graph((), (), (), {}), Options(budget="min", executor="aten", strict=True))
    assert planned.estimate.peak == 0


@pytest.mark.parametrize("largest", [lambda x: x.amax(-1).softmax(0).square().sum(), torch.max], ids=["rows", "all"])
def test_a_maximum_finds_itself_when_matmuls_round_differently_each_time(monkeypatch, largest):
    def unsteady_loops(loop, results, body):
        run, nudge = loop_runner(loop, results, body), 1 + next(loops) * 2.0**-50
        return lambda operands, sizes: run([x * nudge if x.shape[-1:] == (3,) else x for x in operands], sizes)

    loops, loop_runner = itertools.count(), driver.loop_runner
    monkeypatch.setattr(driver, "loop_runner", unsteady_loops)
    x, weight = torch.randn(23, 3).double(), torch.randn(3, 200).double().requires_grad_()
    assert_same_as_eager(lambda x, w: largest(x @ w), x, weight, executor="aten", shard_size=4)


def test_a_sixteen_bit_row_sum_that_is_both_stored_and_read_in_its_loop():
    def loss(x, weight):
        logits = x @ weight
        rows = logits.sum(-1, keepdim=True)
        return (logits * rows).float().logsumexp(-1).mean() + rows.cumsum(0).float().mean()

    x, weight = torch.randn(23, 3).bfloat16(), (torch.randn(3, 200) / 10).bfloat16().requires_grad_()
    report = assert_same_as_eager(loss, x, weight, executor="aten", shard_size=4)
    assert "shard" in {rewrite.rule for rewrite in report.rewrites}


def test_a_clipped_gradient_is_not_left_to_be_computed_on_demand():
    @lowtide.apply_passes(executor="aten", shard_size=4, strict=True)
    def clipped(x, weight):
        (gradient,) = torch.autograd.grad((x @ weight).amax(-1).sum(), weight)
        return gradient / gradient.norm(), gradient.norm()

    gradient, _ = clipped(torch.randn(5, 30), torch.randn(30, 200, requires_grad=True))
    assert type(gradient) is torch.Tensor


def test_no_loop_takes_in_a_reader_of_an_accumulator():
    def gradients(x, soft, labels, *weights):
        logits = F.linear(x @ weights[0], weights[1]).expand(2, 1, 2)
        hard = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        divergence = F.kl_div(logits.log_softmax(-1), soft.softmax(-1), reduction="batchmean")
        loss = logits.square().mean() + divergence + hard
        return loss.detach(), torch.autograd.grad(0.37 * loss, weights)

    weights = [torch.randn(2, 2).double().requires_grad_() for _ in range(2)]
    args = torch.randn(1, 2).double(), torch.randn(1, 2).double().expand(2, 1, 2), torch.tensor([[0], [1]]), *weights
    compiled = lowtide.apply_passes(gradients, executor="aten", budget="min", shard_size=2, strict=True)
    torch.testing.assert_close(compiled(*args), gradients(*args))


@pytest.mark.parametrize("view", [lambda x: x[:, :-1], lambda x: x.T], ids=["sliced", "transposed"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_view_returned_beside_its_detached_twin(view, dynamic):
    def twins(x):
        seen = view(x * 2)
        return seen, seen.detach()

    x = torch.randn(4, 4, requires_grad=True)
    seen, twin = torch.compile(twins, backend="lowtide", options={"executor": "aten"}, dynamic=dynamic)(x)
    assert torch.equal(twin, view(x * 2))
    assert (twin.data_ptr(), twin.requires_grad) == (seen.data_ptr(), False)
