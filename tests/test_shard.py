"""Sharded losses on the inputs that broke other tools. Every test has several shards, the last of them short."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.execute.shards import shards_of
from lowtide.graph.intrinsics import Loop
from lowtide.measure.meter import working_bytes
from tests.helpers import assert_same_as_eager, fired

TOKENS, WIDTH, VOCAB, ROWS = 45, 8, 67, 7


class Head(nn.Module):
    def __init__(self, loss=F.cross_entropy, bias=True, vocab=VOCAB):
        super().__init__()
        self.head, self.loss = nn.Linear(WIDTH, vocab, bias=bias), loss

    def forward(self, hidden, *rest):
        return self.loss(self.head(hidden), *rest)


def batch(*leading, dtype=torch.float32):
    leading = leading or (TOKENS,)
    return torch.randn(*leading, WIDTH, dtype=dtype, requires_grad=True), torch.randint(VOCAB, leading)


def assert_sharded(model, *args, **options):
    report = assert_same_as_eager(model, *args, **{"executor": "aten", "shard_size": ROWS, **options})
    assert "shard" in fired(report), report
    return report


def shifted(logits, labels):
    return F.cross_entropy(logits[:, :-1].reshape(-1, VOCAB), labels[:, 1:].reshape(-1))


def indexed(logits, labels):
    return -logits.log_softmax(-1)[torch.arange(len(labels)), labels].mean()


def focal(logits, labels):
    log_p = logits.log_softmax(-1).gather(1, labels[:, None])
    return -((1 - log_p.exp()) ** 2 * log_p).sum() / 3


def assigned_targets(logits, labels):
    target = torch.full_like(logits, 0.1 / VOCAB)
    target[torch.arange(len(labels)), labels] = 0.9
    return F.kl_div(logits.log_softmax(1), target, reduction="batchmean")


WEIGHTS = torch.linspace(0.5, 2, VOCAB)
LOSSES = {
    "mean": F.cross_entropy,
    "sum": lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum"),
    "none": lambda logits, labels: F.cross_entropy(logits, labels, reduction="none"),
    "token_weights": lambda z, y: (F.cross_entropy(z, y, reduction="none") * torch.arange(len(y))).mean(),
    "weights_and_smoothing": lambda z, y: F.cross_entropy(z, y, WEIGHTS.to(z.dtype), label_smoothing=0.2),
    "soft_targets": lambda z, y: F.cross_entropy(z, F.one_hot(y, VOCAB) * 0.7 + 0.001, WEIGHTS.to(z.dtype)),
    "indexed": indexed,
    "focal": focal,
    "assigned_targets": assigned_targets,
    "binary": lambda z, y: F.binary_cross_entropy_with_logits(z, F.one_hot(y, VOCAB).to(z.dtype)),
    "root_of_mean": lambda z, y: (z - y[:, None]).square().mean().sqrt(),
    "second_consumer": lambda z, y: F.cross_entropy(z, y) + z.abs().mean() + z.mean(0).square().sum(),
    "top_k": lambda z, y: z.topk(3).values.sum() + z.cumsum(-1).sin().mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    assert_sharded(Head(LOSSES[name]), *batch())


@pytest.mark.parametrize("loss", [shifted, lambda z, y: F.cross_entropy(z.transpose(1, 2), y)], ids=["shifted", "2d"])
def test_batch_and_time_are_split_as_one(loss):
    graph = assert_sharded(Head(loss), *batch(5, 9)).plans[0].graph
    assert [op.target.extent for op in graph.ops if isinstance(op.target, Loop)] == [45]


def test_generated_kernels_on_shifted_labels():
    assert_sharded(Head(shifted), *batch(5, 9), executor="inductor")


@pytest.mark.parametrize("rows", [1, 2, 44, 45, 1000])
def test_any_shard_size(rows):
    assert_sharded(Head(), *batch(), shard_size=rows)


@pytest.mark.parametrize("ignored", [slice(None), slice(ROWS, 2 * ROWS)], ids=["all", "one_shard"])
def test_ignored_labels(ignored):
    hidden, labels = batch()
    labels[ignored] = -100
    assert_sharded(Head(), hidden, labels)


def test_rows_that_a_shift_drops_may_hold_anything():
    def last_is_unusable(logits, labels):
        return shifted(logits.masked_fill((torch.arange(9) == 8)[:, None], -torch.inf), labels)

    assert_sharded(Head(last_is_unusable), *batch(5, 9))


@pytest.mark.parametrize("upstream", [65536.0, 0.0, -2.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_upstream_gradient(upstream, dtype):
    assert "defer_scale" in fired(assert_sharded(Head().to(dtype), *batch(dtype=dtype), upstream=upstream))


def test_float16_is_scaled_before_it_can_underflow():
    model = Head(lambda z, y: F.cross_entropy(z.float(), y) * 1e-6).half()
    report = assert_sharded(model, *batch(dtype=torch.float16), upstream=65536.0)
    assert "defer_scale" not in fired(report)
    assert any("underflow" in refusal.reason for refusal in report.refusals)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("upcast", [False, True])
def test_hundreds_of_shards_with_a_confident_model(dtype, upcast):
    model, (hidden, _) = Head(lambda z, y: F.cross_entropy(z.float() if upcast else z, y)).to(dtype), batch(901)
    hidden = (40 * hidden).detach().to(dtype).requires_grad_()
    labels = model.head(hidden).argmax(-1)
    assert model.head(hidden).float().softmax(-1).amax(-1).gt(0.999).any()
    assert_sharded(model, hidden, labels, shard_size=3)


def test_autocast_over_float32_weights():
    class Mixed(Head):
        def forward(self, hidden, labels):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(hidden, labels)

    assert_sharded(Mixed(), *batch())


@pytest.mark.parametrize("frozen", ["weight", "bias", "input", "everything"])
def test_frozen_parts(frozen):
    model, (hidden, labels) = Head(), batch()
    model.head.weight.requires_grad_(frozen not in ("weight", "everything"))
    model.head.bias.requires_grad_(frozen not in ("bias", "everything"))
    assert_sharded(model, hidden.requires_grad_(frozen not in ("input", "everything")), labels)


def test_a_frozen_head_with_an_adapter_builds_no_gradient_of_its_size():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(256, 4000, bias=False).requires_grad_(False)
            self.down, self.up = nn.Linear(256, 2, bias=False), nn.Linear(2, 4000, bias=False)

        def forward(self, hidden, labels):
            return F.cross_entropy(self.head(hidden) + self.up(self.down(hidden)), labels)

    model, hidden, labels = Adapted(), torch.randn(TOKENS, 256), torch.randint(4000, (TOKENS,))
    assert_sharded(model, hidden, labels)
    lowtide.apply_passes(model, executor="aten", shard_size=ROWS)(hidden, labels)
    assert working_bytes(lambda: model(hidden, labels).backward()) < model.head.weight.nbytes / 4


@pytest.mark.parametrize("view", [lambda x: x[::2, 1:9], lambda x: x[:8, :45].T, lambda x: x[:1, :8].expand(45, 8)])
def test_strided_inputs(view):
    class Viewing(Head):
        def forward(self, base, labels):
            return super().forward(view(base), labels)

    base, labels = torch.randn(90, 50, requires_grad=True), batch()[1]
    assert_sharded(Viewing(), base, labels)
    assert_sharded(Head(), view(base.detach()), labels)


@pytest.mark.parametrize("tokens", [0, 1])
def test_no_rows_or_one(tokens):
    assert_same_as_eager(Head(), *batch(tokens), executor="aten", shard_size=ROWS)


def test_more_than_two_billion_logits_are_planned_for():
    with torch.device("meta"):
        model, hidden, labels = Head(vocab=150_000), torch.randn(20_000, WIDTH), torch.zeros(20_000, dtype=torch.long)
    report = lowtide.explain(lowtide.apply_passes(model, executor="aten", shard_size=4096), hidden, labels)
    assert report.peak_before > 2 * 4 * 2**31 > 2 * report.peak_after


@pytest.mark.parametrize("executor", ["aten", "inductor"])
def test_a_label_out_of_range_is_an_error(executor):
    model, (hidden, labels) = lowtide.apply_passes(Head(), executor=executor, shard_size=ROWS, strict=True), batch()
    for label in (VOCAB, -1):
        labels[-1] = label
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            model(hidden, labels)


class Tied(nn.Module):
    def __init__(self, vocab=400):
        super().__init__()
        self.embedding = nn.Embedding(vocab, 32, padding_idx=3)

    def forward(self, tokens):
        return F.cross_entropy(self.embedding(tokens).tanh() @ self.embedding.weight.T, tokens.roll(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tied_embedding_is_scattered_into_the_heads_gradient(dtype):
    assert "accumulate" in fired(assert_sharded(Tied(8000).to(dtype), torch.randint(5, (300,)), shard_size=16))


def test_a_tied_weight_fires_its_hooks_once():
    model, calls = lowtide.apply_passes(Tied(), executor="aten", shard_size=ROWS), []
    model.embedding.weight.register_hook(lambda gradient: calls.append("gradient"))
    model.embedding.weight.register_post_accumulate_grad_hook(lambda weight: calls.append("accumulated"))
    model(torch.randint(400, (TOKENS,))).backward()
    assert calls == ["gradient", "accumulated"]


class Pairs(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.scale, self.loss = nn.Parameter(torch.tensor(1.5)), loss

    def forward(self, left, right):
        return self.loss(self.scale * left @ right.T)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z: F.cross_entropy(z, torch.arange(len(z))) + F.cross_entropy(z.T, torch.arange(len(z))),
        lambda z: (z.logsumexp(0) + z.logsumexp(1) - 2 * z.diag()).mean(),
        lambda z: -F.logsigmoid(z * (2 * torch.eye(len(z)) - 1)).sum(),
        lambda z: (z.softmax(0) * z.softmax(1)).sum() + (z.argmax(0) == 1).sum(),
        lambda z: z.masked_fill(torch.ones_like(z, dtype=torch.bool).triu(1), -torch.inf).log_softmax(0).diag().sum(),
        lambda z: (z.masked_fill(torch.arange(len(z)) % 3 == 0, -1e30).softmax(0) * z.softmax(1)).sum(),
    ],
    ids=["both_directions", "diagonal", "sigmoid", "dual_softmax", "masked_columns", "wholly_masked_columns"],
)
def test_losses_over_rows_and_columns(loss):
    assert_sharded(Pairs(loss).double(), *(batch(dtype=torch.float64)[0] for _ in range(2)))


def test_dropout_on_logits_is_sharded_and_its_draw_is_named():
    report = assert_same_as_eager(
        Head(lambda z, y: F.cross_entropy(F.dropout(z), y)), *batch(), executor="aten", shard_size=ROWS
    )
    assert "shard" in fired(report)
    (refusal,) = (each for each in report.refusals if each.rule == "shard")
    assert "draws random numbers" in refusal.reason
    assert "test_shard.py:" in refusal.source


def test_an_op_without_a_rule_is_named_as_the_obstacle():
    model = Head(lambda z, y: torch.linalg.svdvals(z).sum() + F.cross_entropy(z, y))
    report = assert_same_as_eager(model, *batch(), executor="aten", shard_size=ROWS)
    assert any("svd" in refusal.reason for refusal in report.refusals)


def test_ten_times_the_tokens_cost_only_their_gradients_and_per_token_values():
    def peak(tokens):
        model, (hidden, labels) = Head(vocab=2000), batch(tokens)
        lowtide.apply_passes(model, executor="aten", shard_size=64, budget="1GiB")(hidden, labels)

        def step():
            model(hidden, labels).backward()
            model.zero_grad()
            hidden.grad = None

        return working_bytes(step)

    per_token = (peak(5000) - peak(500)) / 4500
    assert 4 * WIDTH <= per_token <= 4 * WIDTH + 32


@pytest.mark.parametrize("shard_size", [ROWS, None])
def test_a_16_bit_maximum_finds_its_element_in_generated_code(shard_size):
    model = Head(lambda logits: (logits * 0.37 + 0.11).amax(-1).mean()).bfloat16()
    report = assert_same_as_eager(model, batch(dtype=torch.bfloat16)[0], shard_size=shard_size)
    assert ("shard" in fired(report)) == bool(shard_size)


@pytest.mark.parametrize(
    ("extent", "rows", "counts"),
    [(74, 32, [32, 16, 26]), (80, 32, [32, 32, 16]), (64, 32, [32, 32]), (10, 32, [10]), (35, 16, [16, 16, 3])],
)
def test_a_thin_last_shard_takes_rows_from_the_one_before(extent, rows, counts):
    numbers = torch.arange(extent)
    shards = list(shards_of([numbers], [0], extent, rows, 0, None, []))
    assert [count for _, count in shards] == counts
    assert torch.equal(torch.cat([shard for (shard,), _ in shards]), numbers)
