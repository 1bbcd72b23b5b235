"""What lowtide says of training that nobody asked it to explain."""

import copy
import pickle
import unittest

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.measure.meter import working_bytes
from lowtide.remarks import Edit, Refusal
from lowtide.report.hints import with_a_hint
from lowtide.units import size_text
from tests.helpers import fired
from tests.test_explain import ATEN, head_call
from tests.test_outside import Language, cross_entropy, tokens
from tests.test_step_budget import ROWS, WIDTH, Broken, Scorer


@pytest.fixture(autouse=True)
def not_silenced(monkeypatch):
    monkeypatch.delenv("LOWTIDE_QUIET")


def train(model, loss, steps=4):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def said(capsys, model, loss, **options):
    model.optimizer = train(lowtide.apply_passes(model, **ATEN | options), loss)
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("lowtide: ")]


def test_one_line_gives_the_peak_and_the_saving(capsys):
    model, batch = Language(), tokens()
    (line,) = said(capsys, model, lambda: cross_entropy(model(batch), batch), budget="min")
    report = lowtide.explain(model)
    assert report.peak_after < report.peak_before / 3
    assert f"{size_text(report.peak_after)} by prediction" in line
    assert f"without lowtide it would be at least {size_text(report.peak_eager)}" in line


class MostlyAsWritten(torch.nn.Module):
    """Its graphs read only the frozen norm's weight."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = torch.nn.Linear(512, 512), torch.nn.LayerNorm(512).requires_grad_(False)

    @torch.compiler.disable
    def as_written(self, x):
        return self.layer(x)

    def forward(self, x):
        return self.norm(self.as_written(self.norm(self.as_written(x)).sin())).square().mean()


def test_weights_and_state_that_no_graph_reads_are_in_the_peak(capsys):
    model, batch = MostlyAsWritten(), torch.randn(8, 512)
    (line,) = said(capsys, model, lambda: model(batch), budget="min")
    report, weights = lowtide.explain(), model.layer.weight.nbytes
    assert len(report.plans) > 1
    assert report.held >= 3 * weights  # with Adam's two moments
    assert report.peak_after == lowtide.explain(model).peak_after >= 4 * weights
    assert f"at least {size_text(report.peak_after)} by prediction" in line


def test_under_accumulation_it_waits_for_the_optimizers_state(capsys):
    model, *batch = head_call(300)
    optimizer = torch.optim.Adam(lowtide.apply_passes(model, **ATEN).parameters())
    for update in range(3):
        for _ in range(4):
            model(*batch).backward()
        assert ("lowtide: " in capsys.readouterr().err) == (update == 2)
        optimizer.step()
        optimizer.zero_grad()


def test_the_frontier_says_what_other_budgets_cost():
    model, *batch = head_call(2000)
    report = lowtide.explain(lowtide.apply_passes(model, **ATEN), *batch)
    (chosen,) = [point for point in report.frontier if point.is_chosen]
    assert (chosen.peak, chosen.slowdown) == (report.peak_after, pytest.approx(report.slowdown))
    assert "chosen" in repr(report)
    assert "Peak against time" in report.to_html()
    for point in report.frontier:
        other = lowtide.explain(lowtide.apply_passes(model, budget=point.peak, **ATEN), *batch)
        assert other.peak_after <= point.peak
        assert other.slowdown <= 1.03 * point.slowdown
    assert len(report.frontier) > 2


def test_no_saving_is_negative_when_the_update_is_the_peak():
    model, *batch = head_call(1)
    model.optimizer = train(lowtide.apply_passes(model, budget="min", **ATEN), lambda: model(*batch))
    report = lowtide.explain(model)
    assert {(each.type, each.op) for each in report.at_peak} == {
        ("gradients", "backward"),
        ("temporaries", "the update"),
    }
    credits = [report.remainder, *(each.saved for each in report.rewrites)]
    assert min(credits) >= 0
    assert sum(credits) == report.peak_before - report.peak_after


def test_the_search_is_logged():
    model, *batch = head_call(500)
    with unittest.TestCase().assertLogs("lowtide.search", "DEBUG") as logged:
        lowtide.explain(lowtide.apply_passes(model, **ATEN), *batch)
    assert all(any(words in line for line in logged.output) for words in ("shard proposes", "has run", "picks"))


@pytest.mark.parametrize(
    ("rows", "options", "why"),
    [
        (2, {}, "of it are weights, gradients, state and inputs"),
        (300, {"budget": "1GiB"}, "it fits the budget"),
        (300, {"disable": ["shard", "parts", "recompute", "reuse"]}, 'budget="min"'),
    ],
)
def test_or_why_nothing_was_saved(rows, options, why, capsys):
    model, *batch = head_call(rows)
    (line,) = said(capsys, model, lambda: model(*batch), **options)
    assert line.startswith("lowtide: nothing was saved")
    assert why in line


def test_a_model_that_is_trained_but_never_called(capsys):
    model, x, _ = head_call()
    (line,) = said(capsys, model, lambda: model.body(x).sum())
    assert "never called the model's forward" in line


@pytest.mark.parametrize("how", ["option", "environment"])
def test_it_can_be_silenced(how, capsys, monkeypatch):
    monkeypatch.setenv("LOWTIDE_QUIET", str(int(how == "environment")))
    model, *batch = head_call(2)
    assert not said(capsys, model, lambda: model(*batch), quiet=how == "option")


def test_explain_finds_each_models_last_step_and_runs_nothing():
    (first, *batch), (second, *smaller) = head_call(300), head_call(100)
    with pytest.raises(TypeError, match="missing"):
        lowtide.explain(lowtide.apply_passes(first, shard_size=64, **ATEN))
    optimizer = train(first, lambda: first(*batch), steps=2)
    train(lowtide.apply_passes(second, shard_size=64, **ATEN), lambda: second(*smaller), steps=1)
    with torch.no_grad():
        first(*batch)
    first.register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    reports = lowtide.explain(first), lowtide.explain(second), lowtide.explain()
    assert [report.loops[0].extent for report in reports] == [300, 100, 100]
    state = sum(each.nbytes for entries in optimizer.state.values() for each in entries.values())
    assert reports[0].held == state + sum(each.nbytes for each in (*first.parameters(), *batch))


class Checkpointed(Scorer):
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x.square().mean()


class Mixed(Scorer):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return F.softplus(self.layers(x)).float().mean()


@pytest.mark.parametrize("build", [Broken, Checkpointed, Mixed])
def test_eagers_peak_is_near_the_measured_one(build):
    model, x = build(), torch.randn(ROWS, WIDTH)
    measured = working_bytes(lambda: (model(x).backward(), model.zero_grad()))
    report = lowtide.explain(lowtide.apply_passes(model, **ATEN), x)
    assert report.peak_eager - report.held == pytest.approx(
        measured, rel=0.25 if build is Mixed else 0.1
    )  # 16-bit scratch


def test_it_says_what_min_would_give():
    model, *batch = head_call(2000)
    ample = lowtide.explain(lowtide.apply_passes(copy.deepcopy(model), budget="1GiB", **ATEN), *batch)
    lean = lowtide.explain(lowtide.apply_passes(model, budget="min", **ATEN), *batch)
    assert "shard" not in fired(ample)
    assert ample.leanest.peak == lean.peak_after < ample.peak_after / 3
    assert size_text(lean.peak_after) in next(line for line in str(ample).splitlines() if line.startswith('"min"'))
    assert pickle.loads(pickle.dumps(lean.to_dict()))["leanest"]["peak"] == lean.peak_after


def test_the_tensors_at_the_peak_are_every_graphs():
    report = lowtide.explain(lowtide.apply_passes(Broken(), budget="1GiB", **ATEN), torch.randn(ROWS, WIDTH))
    assert {"first", "second"} <= {tensor.module.partition(".")[0] for tensor in report.at_peak}
    assert sum(tensor.nbytes for tensor in report.at_peak) == pytest.approx(report.peak_after - report.held, rel=0.05)


def test_no_hint_asks_for_an_edit_to_a_library():
    hints = Edit("change this line"), "pass an option"
    assert [Refusal("capture", "", "pytest/__init__.py:3", hint).hint for hint in hints] == ["", "pass an option"]
    assert Refusal("capture", "", f"{__file__}:3", hints[0]).hint == "change this line"


def test_a_refusal_in_a_library_has_a_hint_too():
    source = f"{torch.nn.functional.__file__}:1"
    refusal = Refusal("defer_output", "a view of it is returned", source, Edit("return only the loss"))
    assert refusal.hint == ""
    assert "give apply_passes the function" in with_a_hint(refusal).hint
