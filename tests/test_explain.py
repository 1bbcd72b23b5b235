"""The report: without data, as a dict, as a page and in a terminal."""

import json
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import lowtide
from golden.optimizers import TextbookAdamW
from lowtide.remarks import Refusal, Rewrite
from lowtide.report.step import KINDS

ATEN = {"executor": "aten", "strict": True}
HOSTILE = "<script>alert('&')</script>\x1b[2J"


class Head(nn.Module):
    def __init__(self, width=16, classes=500):
        super().__init__()
        self.body, self.head = nn.Linear(width, width), nn.Linear(width, classes, bias=False)

    def forward(self, x, target):
        return F.cross_entropy(self.head(self.body(x).tanh()), target)


def head_call(rows=300, width=16, classes=500):
    return Head(width, classes), torch.randn(rows, width), torch.zeros(rows, dtype=torch.long)


def explained(model, *args, **options):
    return lowtide.explain(lowtide.apply_passes(model, **ATEN | options), *args)


def whole_step(model, **options):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(*args):
        loss = model(*args)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return lowtide.apply_passes(step, **ATEN | options), optimizer


def highest(moments, kind):
    return max(moment.live[KINDS.index(kind)] for moment in moments)


@pytest.fixture(scope="module")
def report():
    return explained(*head_call(), shard_size=64)


def test_fake_tensors_give_the_report_of_real_ones(report):
    with FakeTensorMode():
        call = head_call()
    fake = explained(*call, shard_size=64)
    assert (fake.peak_before, fake.peak_after, fake.loops) == (report.peak_before, report.peak_after, report.loops)


def test_a_whole_step_of_terabytes_on_meta_tensors():
    with torch.device("meta"):
        model, *args = head_call(rows=1 << 16, width=1 << 17, classes=1 << 20)
    step, optimizer = whole_step(model, budget="80GiB")
    weights = list(model.parameters())
    report = lowtide.explain(step, *args)
    nbytes = sum(weight.nbytes for weight in weights)
    assert highest(report.after, "weights") == nbytes
    assert highest(report.after, "state") == pytest.approx(2 * nbytes, abs=100)
    assert highest(report.before, "gradients") >= model.head.weight.nbytes
    assert report.meets_budget is False
    assert "NOT met" in str(report)
    assert "a tensor without data was read as 1.0" in [refusal.reason for refusal in report.refusals]
    assert not any("optimizer is outside" in sentence for sentence in report.coverage)
    assert all(type(weight) is nn.Parameter and weight.is_meta and weight.grad is None for weight in weights)
    assert not optimizer.state
    with pytest.raises(RuntimeError, match="meta"):
        args[1][0].item()


def test_state_that_is_rebound_reuses_its_buffer_on_meta_tensors_too():
    weight = nn.Parameter(torch.empty(4096, 4096, device="meta"))
    weight.grad = torch.empty_like(weight)
    report = lowtide.explain(lowtide.apply_passes(TextbookAdamW([weight]), strict=True))
    assert report.peak_after - report.held < weight.nbytes / 100


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_on_meta_tensors_builds_no_scores(dtype):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q, dropout_p=0.1, is_causal=True).sum()

    q = torch.empty(2, 8, 16384, 64, dtype=dtype, device="meta", requires_grad=True)
    report = lowtide.explain(lowtide.apply_passes(attend, budget="1GiB", **ATEN), q)
    assert report.peak_before < 10 * q.nbytes  # the scores are 256 times as large
    assert report.meets_budget


def test_a_module_says_that_the_optimizer_is_outside(report):
    (sentence,) = report.coverage
    assert "The optimizer is outside" in sentence


def test_several_graphs_are_one_step():
    def broken(x):
        y = x.sin().exp()
        torch._dynamo.graph_break()
        return y.cos().sum()

    report = lowtide.explain(lowtide.apply_passes(broken, budget="1GB", **ATEN), torch.randn(999, requires_grad=True))
    assert "2 graphs" in report.coverage[0]
    assert [report.after[at].run for at in (0, -1)] == [0, 0]
    assert {moment.run for moment in report.after} == {0, 1}


def test_the_dict_is_json_and_its_timeline_adds_up_to_the_peaks(report):
    found = report.to_dict()
    assert json.loads(json.dumps(found)) == found
    for when in ("before", "after"):
        columns = [found["timeline"][when][kind] for kind in KINDS]
        assert max(map(sum, zip(*columns, strict=True))) == found[f"peak_{when}"]
    assert found["peak_after"] == report.plans[0].estimate.peak
    assert max(found["timeline"]["before"]["activations"]) >= 300 * 500 * 4
    (loop,) = found["loops"]
    assert loop["extent"] == 300
    assert loop["shards"] == -(-300 // loop["rows"]) >= 5
    assert any(tensor["source"].startswith("tests/test_explain.py:") for tensor in found["at_peak"])


def with_names(report, name):
    return replace(
        report,
        coverage=[],
        at_peak=[replace(report.at_peak[0], op=name, module=name, source=name)],
        rewrites=[Rewrite("shard", name, name)],
        refusals=[Refusal("capture", name, name, name)],
        loops=[replace(report.loops[0], source=name)],
    )


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_is_self_contained_and_names_stay_text(report, tmp_path):
    hostile = with_names(report, HOSTILE)
    hostile.to_html(tmp_path / "report.html")
    for html in ((tmp_path / "report.html").read_text(encoding="utf-8"), hostile._repr_html_()):
        page = Parsed(html)
        assert page.texts.count(HOSTILE) == 9
        assert "svg" in page.tags
        assert not page.tags & {"script", "link", "img"}
        assert not page.attributes & {"src", "href"}
        assert set(KINDS) <= set(page.texts)


def test_the_text_fits_a_terminal(report):
    assert "rows per shard" in str(report)
    text = str(with_names(report, "very/long/" * 30 + HOSTILE + " model.py:12"))
    assert max(map(len, text.splitlines())) <= 120
    assert "model.py:12" in text
    assert "\x1b" not in text


def test_a_call_that_runs_no_graph():
    empty = lowtide.explain(lambda: 3)
    assert "No graph ran" in str(empty)
    assert "No graph ran" in empty.to_html()
    assert empty.to_dict()["graphs"] == 0


def test_a_whole_steps_gradient_has_the_module_that_it_belongs_to():
    model, *batch = head_call(rows=4)
    report = lowtide.explain(whole_step(model, disable=["schedule", "reuse"])[0], *batch)
    made = [value for op in report.plans[0].graph.ops if op.name == "mm" for value in op.values]
    gradient = next(value for value in made if value.numel == model.head.weight.numel())
    assert gradient.origin.module.endswith("head")
    assert "F.cross_entropy" in gradient.origin.code
