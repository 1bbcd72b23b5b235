"""`arena=True`: the same results out of one buffer, which the memory model counts."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.execute import arena
from lowtide.graph.ir import Value
from lowtide.measure.meter import working_bytes
from tests.helpers import assert_same_as_eager

ATEN = {"arena": True, "executor": "aten", "strict": True}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 96), nn.Linear(96, 32)

    def forward(self, x):
        return self.second(self.first(x).tanh().sin()).sigmoid() * x


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(16, 16), nn.Linear(16, 301)

    def forward(self, x, target):
        return F.cross_entropy(self.head(F.dropout(self.body(x).relu(), 0.2)), target)


@pytest.fixture
def requests():
    arena.counts.clear()
    return arena.counts


def pair(**options):
    eager = Net()
    return eager, lowtide.apply_passes(copy.deepcopy(eager), **ATEN | options)


def gradients(model, output, **keywords):
    return torch.autograd.grad(output.square().sum(), list(model.parameters()), **keywords)


def measured_and_report(model, x):
    report = lowtide.explain(model, x)

    def step():
        model(x).backward(upstream.clone())
        model.zero_grad()

    upstream = torch.ones_like(x)
    return report.held + working_bytes(step), report


@pytest.mark.parametrize("executor", ["aten", "inductor"])
def test_a_module_runs_in_its_arena_at_the_predicted_peak(executor, requests):
    eager, model = pair(executor=executor)
    x = torch.randn(500, 32)
    torch.testing.assert_close(gradients(model, model(x)), gradients(eager, eager(x)))
    measured, report = measured_and_report(model, x)
    assert "arena" in [rewrite.rule for rewrite in report.rewrites]
    assert requests["served"] > 0
    assert requests["refused"] == 0
    assert measured == pytest.approx(report.peak_after, rel=0.01)


def test_a_loop_with_a_short_last_shard_runs_in_the_arena(requests):
    report = assert_same_as_eager(Head(), torch.randn(100, 16), torch.randint(301, (100,)), shard_size=23, **ATEN)
    assert report.loops
    assert requests["served"] > 2 * report.loops[0].shards
    assert requests["refused"] == 0


def test_outputs_and_gradients_are_not_in_the_arena(monkeypatch):
    memories, serving = [], arena.Arena.lease
    monkeypatch.setattr(arena.Arena, "lease", lambda self, *x: memories.append(self._memory) or serving(self, *x))
    _, model = pair()
    x = torch.randn(500, 32, requires_grad=True)
    output = model(x)
    assert memories[0]() is not None
    output.sum().backward()
    gc.collect()
    assert all(memory() is None for memory in memories)  # though the output and every gradient are still held


def test_retain_graph_and_two_forwards_before_a_backward(requests):
    eager, model = pair()
    a, b = torch.randn(2, 200, 32)
    first, second = model(a), model(b)
    kept = gradients(model, first, retain_graph=True)
    results = gradients(model, second), gradients(model, first), kept, first
    expected = gradients(eager, eager(a))
    torch.testing.assert_close(results, (gradients(eager, eager(b)), expected, expected, eager(a)))
    assert requests["refused"] == 0


def test_threads_and_changing_shapes(requests):
    eager, model = pair()
    batches = [torch.randn(rows, 32) for rows in (200, 90, 333, 41, 700, 200)]

    def run(x):
        return gradients(model, model(x))

    expected = [gradients(eager, eager(x)) for x in batches]
    torch.testing.assert_close(list(map(run, batches)), expected)
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, batches * 4)), expected * 4)
    assert requests["refused"] == 0


def test_a_saved_tensor_that_a_hook_keeps_is_not_overwritten(requests):
    eager, model = pair(disable=["reuse"])
    x, kept = torch.randn(200, 32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append((t, t.clone())) or t, lambda t: t):
        output = model(x)
    torch.testing.assert_close(gradients(model, output), gradients(eager, eager(x)))
    assert all(torch.equal(tensor, before) for tensor, before in kept)
    assert requests["refused"] > 0


def test_under_the_users_checkpoint_and_without_gradients():
    eager, model = pair()
    x = torch.randn(200, 32)
    output = checkpoint(model, x, use_reentrant=False)
    torch.testing.assert_close(gradients(model, output), gradients(eager, eager(x)))
    with torch.inference_mode():
        torch.testing.assert_close(model(x), eager(x))


def test_the_gradients_of_a_whole_step_share_space(requests):
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(128, 128, bias=False), nn.Tanh())))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @lowtide.apply_passes(**ATEN)
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    x = torch.randn(8, 128)
    (plan,) = lowtide.verify(step, x).report.plans
    layout, weight = plan.at(plan.sizes).layout, 128 * 128 * 4
    assert sum(slot.nbytes == weight for slot in layout.slots.values()) >= 6
    assert layout.size < 2 * weight
    assert requests["refused"] == 0


def test_a_budget_counts_the_arena():
    x = torch.randn(500, 32)
    with_arena = lowtide.explain(pair(budget="1GiB")[1], x).peak_after
    without = lowtide.explain(pair(budget="1GiB", arena=False)[1], x).peak_after
    assert with_arena > without
    for budget in (with_arena, without):
        measured, report = measured_and_report(pair(budget=budget)[1], x)
        assert measured <= budget
        assert "arena" in [each.rule for each in (*report.rewrites, *report.refusals)]


def test_a_slot_is_refused_while_it_is_in_use_or_too_small():
    a, b = (Value(name, dtype=torch.float32) for name in "ab")
    layout = arena.Layout({a: arena.Slot(0, 64), b: arena.Slot(32, 64)}, 96, 96, torch.device("cpu"))
    with (memory := arena.Arena(layout)).serving():
        view = arena.slot_for(a, (16,), (1,))[3:].fill_(7)
        assert arena.slot_for(b, (16,), (1,)) is None
        outside = memory.moved_out(view)
        del view
        assert arena.slot_for(b, (17,), (1,)) is None
        arena.slot_for(b, (16,), (1,)).zero_()
    assert outside.tolist() == [7] * 13
