"""One op does not switch off a graph's rewrites, and the report says why a large tensor stays."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from tests.helpers import assert_same_as_eager, fired

ROWS, WIDTH, CLASSES = 400, 8, 1000


class Head(nn.Module):
    def __init__(self, before=lambda head, x: x, after=lambda logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.after = before, after
        self.matrix, self.out = nn.Parameter(torch.eye(WIDTH) + torch.rand(WIDTH, WIDTH) / 9), nn.Linear(WIDTH, CLASSES)
        self.recurrent = nn.GRU(WIDTH, WIDTH)

    def forward(self, x, labels):
        x = self.before(self, x)
        return F.cross_entropy(self.after(self.out(x)), labels[: len(x)])


def batch():
    return torch.randn(ROWS, WIDTH), torch.randint(CLASSES, (ROWS,))


BESIDE = {
    "inv": lambda head, x: x @ torch.linalg.inv(head.matrix),
    "cholesky": lambda head, x: x @ torch.linalg.cholesky(head.matrix @ head.matrix.T),
    "solve": lambda head, x: torch.linalg.solve(head.matrix, x.T).T,
    "recurrent": lambda head, x: head.recurrent(x.view(4, -1, WIDTH))[0].flatten(0, 1),
    "nonzero": lambda head, x: x[(x[:, 0] > -1).nonzero()[:, 0]],
    "mask": lambda head, x: x[x[:, 0] > -1],
}


@pytest.mark.parametrize("op", BESIDE)
def test_a_head_is_sharded_beside(op):
    report = assert_same_as_eager(Head(BESIDE[op]).double(), batch()[0].double(), batch()[1], executor="aten")
    assert "shard" in fired(report)
    assert report.peak_after < report.peak_before / 2


def test_a_singular_matrix_raises_as_in_eager():
    model = lowtide.apply_passes(Head(BESIDE["inv"]), executor="aten", strict=True)
    model(*batch()).backward()
    nn.init.zeros_(model.matrix)
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        model(*batch())


def capped(logits):
    logits = logits.clone()
    logits[logits > 1] = 1.0
    return logits


ON_THE_LOGITS = {
    "boolean index_put": capped,
    "dropout": lambda logits: F.dropout(logits, 0.3),
    "repeat": lambda logits: logits.repeat(1, 2),
    "stack": lambda logits: torch.stack([logits, logits.sin()], 2).amax(2),
    "spectrum": lambda logits: torch.view_as_real(torch.fft.rfft(logits, 2 * CLASSES)).square().sum(-1) / CLASSES,
}


@pytest.mark.parametrize("op", ON_THE_LOGITS)
def test_a_head_is_sharded_through(op):
    model = Head(after=ON_THE_LOGITS[op]).double()
    report = assert_same_as_eager(model, batch()[0].double(), batch()[1], executor="aten", budget="min")
    assert "shard" in fired(report)
    assert report.peak_after < report.peak_before / 2


class Transcriber(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.settings, self.out = settings, nn.Linear(WIDTH, 50, dtype=torch.float64)

    def forward(self, sound, *labels):
        return F.ctc_loss(self.out(sound).log_softmax(2), *labels, **self.settings)


@pytest.mark.parametrize("is_padded", [True, False])
@pytest.mark.parametrize(
    "settings", [{}, {"reduction": "sum", "blank": 49}, {"reduction": "none", "zero_infinity": True}], ids=str
)
def test_ctc_stays_in_the_graph(settings, is_padded):
    letters = torch.tensor([3, 0, 6, 2, 5])
    frames = torch.tensor([12, 9, 4 if settings.get("zero_infinity") else 11, 12, 10])  # 6 letters need more than 4
    text = torch.randint(1, 49, (5, 6) if is_padded else (int(letters.sum()),))
    sound = torch.randn(12, 5, WIDTH, dtype=torch.float64)
    report = assert_same_as_eager(Transcriber(**settings), sound, text, frames, letters, executor="aten", shard_size=2)
    assert len(report.plans) == 1
    assert "shard" in fired(report)


def largest_reason(model, *inputs, **options):
    report = lowtide.explain(lowtide.apply_passes(model, executor="aten", **options), *inputs)
    assert all(tensor.reason for tensor in report.at_peak)
    assert " ".join(report.at_peak[0].reason.split()[:3]) in str(report)
    return report.at_peak[0].reason


def test_the_report_names_the_op_that_keeps_a_tensor_whole():
    model = Head(after=lambda logits: F.batch_norm(logits, None, None, training=True))
    assert "its statistics are taken over the whole batch" in largest_reason(model, *batch())


def test_the_report_says_that_a_gradient_is_a_result():
    assert "result" in largest_reason(nn.Linear(600, 600), torch.randn(2, 600))


def test_the_report_says_that_a_tensor_is_a_shard():
    assert "one shard" in largest_reason(Head(), *batch(), shard_size=200)
