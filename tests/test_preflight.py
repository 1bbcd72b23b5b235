"""Ops that lowtide adds are tried before the first call runs any of the graph."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.capture import backend
from lowtide.errors import BudgetError, LowtideError, LowtideWarning
from lowtide.measure.meter import working_bytes
from lowtide.passes.loops import opening
from lowtide.search import preflight
from tests.helpers import assert_same_as_eager, fired

aten = torch.ops.aten


class Contrastive(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        z = F.dropout(super().forward(x), 0.1)
        scores = (z @ z.T).masked_fill(torch.eye(len(z), dtype=torch.bool), -1e4)
        return F.cross_entropy(scores, torch.arange(len(z)).roll(len(z) // 2))


def without_a_kernel(size, **_):
    positions = torch.arange(size, dtype=torch.uint16)
    return positions.unsqueeze(1) == positions


def with_types_that_differ(size, **_):
    """Fake tensors let this pass."""
    positions = torch.arange(size)
    return torch.ops.aten.index_select(positions.unsqueeze(1) == positions, 0, positions.to(torch.int16))


@pytest.fixture
def x():
    return torch.randn(300, 8)


@pytest.fixture(autouse=True)
def no_earlier_warnings(monkeypatch):
    monkeypatch.setattr(lowtide.errors, "_warned", set())


def break_opening(monkeypatch, definition):
    monkeypatch.setitem(opening._definitions(), aten.eye.default, definition)


def break_tracing(monkeypatch, definition):
    monkeypatch.setitem(backend.DECOMPOSITIONS, aten.eye.default, definition)


@pytest.mark.parametrize("executor", ["aten", "inductor"])
def test_an_identity_mask_is_sharded(executor, x):
    assert "shard" in fired(assert_same_as_eager(Contrastive(), x, executor=executor, shard_size=64))


@pytest.mark.parametrize("definition", [without_a_kernel, with_types_that_differ])
@pytest.mark.parametrize("spoil", [break_opening, break_tracing])
def test_an_added_op_that_cannot_run_leaves_the_code_unrewritten(spoil, definition, x, monkeypatch):
    spoil(monkeypatch, definition)
    with pytest.warns(LowtideWarning, match="pass strict=True"):
        report = assert_same_as_eager(Contrastive(), x, executor="aten", shard_size=64, strict=False)
    assert not report.rewrites
    assert any("failed with" in each.reason for each in report.refusals)


@pytest.mark.parametrize(
    ("options", "error"), [({"strict": True, "shard_size": 64}, LowtideError), ({"budget": 400_000}, BudgetError)]
)
@pytest.mark.filterwarnings("ignore::lowtide.errors.LowtideWarning")
def test_or_raises_before_anything_has_changed(options, error, x, monkeypatch):
    model = Contrastive()
    lowtide.apply_passes(copy.deepcopy(model), executor="aten", **options)(x)  # it can be met
    torch.compiler.reset()
    break_opening(monkeypatch, without_a_kernel)
    state = torch.get_rng_state()
    with pytest.raises(error):
        lowtide.apply_passes(model, executor="aten", **options)(x)
    assert model.calls == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_the_trial_takes_next_to_no_memory(x, monkeypatch):
    plan = lowtide.explain(lowtide.apply_passes(Contrastive(), executor="aten", shard_size=64), x).plans[0]
    monkeypatch.setattr(preflight, "_passed", set())
    peak = working_bytes(lambda: preflight.check_added_ops(plan.graph, plan.graph.but(ops=())), settle=False)
    assert 0 < peak < 1024


def test_an_op_that_only_the_small_sizes_break_is_no_failure(x):
    def scattered(x):
        return torch.select_scatter(x, x[0] * 2, 0, 7).slice_scatter(x[:5], 0, 3, 8).sum()

    torch.testing.assert_close(lowtide.apply_passes(scattered, executor="aten", strict=True)(x), scattered(x))
