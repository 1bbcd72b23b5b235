"""A loop runs only the rows that count."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.execute import shards
from tests.helpers import assert_same_as_eager, fired
from tests.test_parts import EXECUTORS

BATCH, LENGTH, WIDTH, CLASSES, IGNORE = 4, 50, 16, 300, -100


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def per_token(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp_min(0)[..., None]).squeeze(-1)


def with_accuracy(logits, labels):
    return flat(logits, labels), ((logits.argmax(-1) == labels) & (labels != IGNORE)).sum()


SKIPPING = {
    "mean": flat,
    "sum": lambda logits, labels: flat(logits, labels, reduction="sum"),
    "shifted": lambda logits, labels: flat(logits[:, :-1], labels[:, 1:]),
    "class weights": lambda logits, labels: flat(logits, labels, weight=torch.linspace(0, 2, CLASSES).to(logits)),
    "smoothed": lambda logits, labels: flat(logits, labels, label_smoothing=0.1),
    "times a mask": lambda logits, labels: -(per_token(logits, labels) * (labels != IGNORE)).sum() / 7,
    "with accuracy": with_accuracy,
}
NEEDING_ALL = {
    "a penalty on every row": lambda logits, labels: flat(logits, labels) + logits.logsumexp(-1).square().mean(),
    "every row's choice": lambda logits, labels: (flat(logits, labels), logits.argmax(-1)),
    "a logarithm before the mask": lambda logits, labels: ((-per_token(logits, labels)).log() * (labels >= 0)).sum(),
}


class Head(nn.Module):
    def __init__(self, loss=flat):
        super().__init__()
        self.loss, self.head = loss, nn.Linear(WIDTH, CLASSES)

    def forward(self, hidden, labels):
        return self.loss(self.head(hidden), labels)


def batch(kept=0.3):
    labels = torch.randint(CLASSES, (BATCH, LENGTH)).masked_fill(torch.rand(BATCH, LENGTH) >= kept, IGNORE)
    return torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True), labels


@pytest.fixture
def gathered(monkeypatch):
    """The rows of each shard that was run by gathering."""
    counts, usual = [], shards._gathered

    def counting(*args):
        for arguments, rows in usual(*args):
            counts.append(rows)
            yield arguments, rows

    monkeypatch.setattr(shards, "_gathered", counting)
    return counts


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", SKIPPING)
def test_ignored_rows_do_not_run(gathered, executor, name):
    report = assert_same_as_eager(Head(SKIPPING[name]), *batch(), shard_size=23, executor=executor)
    assert "skip_rows" in fired(report)
    assert len(gathered) > 1
    assert max(gathered) <= 23


@pytest.mark.parametrize("name", NEEDING_ALL)
def test_a_row_that_anything_reads_still_runs(name):
    assert_same_as_eager(Head(NEEDING_ALL[name]), *batch(), shard_size=23, executor="aten")


@pytest.mark.parametrize("kept", [0, 0.01, 0.97, 1])
def test_any_share_of_ignored_rows(kept):
    hidden, labels = batch(kept)
    assert_same_as_eager(
        Head().double(), hidden.detach().double().requires_grad_(), labels, shard_size=23, executor="aten"
    )


def test_the_work_falls_with_the_rows():
    model, (hidden, labels) = lowtide.apply_passes(Head(), shard_size=23, executor="aten"), batch()
    model(hidden, labels)
    with torch.profiler.profile(with_flops=True) as profiler:
        model(hidden, labels)
    forward = sum(each.flops for each in profiler.events() if each.name == "aten::addmm")
    assert forward == 2 * WIDTH * CLASSES * int((labels != IGNORE).sum())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_ignored_row_that_is_not_finite_spoils_the_gradients_as_in_eager(gathered, bad):
    eager, (hidden, labels) = Head(), batch()
    model = lowtide.apply_passes(copy.deepcopy(eager), shard_size=23, executor="aten", strict=True)
    labels[1, 7], hidden.data[1, 7, 3] = IGNORE, bad
    ours, theirs = (
        (loss := each(hidden, labels), torch.autograd.grad(loss, [hidden, *each.parameters()]))
        for each in (model, eager)
    )
    assert gathered
    assert theirs[0].isfinite()
    assert theirs[1][1].isnan().any()
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_an_overflow_within_a_skipped_row_is_not_seen():
    eager, (hidden, labels) = Head(), batch()
    eager.head.weight.data[:, 3] = 4
    labels[1, 7], hidden.data[1, 7, 3] = IGNORE, 3e38

    def is_finite(model):
        return torch.autograd.grad(model(hidden, labels), model.head.weight)[0].isfinite().all()

    options = {"shard_size": 23, "executor": "aten"}
    assert not is_finite(eager)
    assert is_finite(lowtide.apply_passes(copy.deepcopy(eager), **options))
    assert not is_finite(lowtide.apply_passes(copy.deepcopy(eager), **options, disable="skip_rows"))
