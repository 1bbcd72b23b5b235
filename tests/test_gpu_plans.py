"""Plans that are made only for a GPU, run here on a CPU. tests/gpu runs them on CUDA."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.graph.intrinsics import Loop, is_fence
from lowtide.graph.kinds import is_product
from lowtide.search.pick import preferring
from lowtide.target import machines
from lowtide.target.devices import Target, planning_for
from lowtide.target.gpus import H100
from tests.helpers import assert_same_as_eager, fired

TOKENS, WIDTH, VOCAB = 250, 64, 500


@pytest.fixture(autouse=True)
def gpu_with_much_to_do(monkeypatch):
    """As at a GPU's sizes, matmuls take the time and launches take none. Short sums are taken if allowed."""
    free = dict.fromkeys(["launch", "generated_launch", "entry", "scalar", "turn", "slicing", "shortest_kernel"], 0)
    slow = replace(machines.machine_of(H100), **free, bfloat16_flops=1e11, thin=0, processors=1)
    monkeypatch.setattr(machines, "machine_of", lambda *_: slow)
    with planning_for(Target(H100)), preferring(lambda x: "short_sums" in x.rules):
        yield


@pytest.fixture
def in_one_loop():
    """A leaner plan has more loops, and sums nothing over shards."""

    def is_wanted(setting):
        details = " ".join(each.detail for each in setting.candidate.rewrites)
        return "along dimension 0, in 1 loop" in details and "second loop" not in details

    with preferring(is_wanted):
        yield


class Head(nn.Module):
    def __init__(self, loss=F.cross_entropy):
        super().__init__()
        self.head, self.loss = nn.Linear(WIDTH, VOCAB, bias=False, dtype=torch.bfloat16), loss

    def forward(self, hidden, labels):
        return self.loss(self.head(hidden).float(), labels)


def batch(tokens=TOKENS):
    return torch.randn(tokens, WIDTH, dtype=torch.bfloat16, requires_grad=True), torch.randint(VOCAB, (tokens,))


def loops(report):
    return [op for op in report.plans[0].graph.ops if isinstance(op.target, Loop)]


def type_of_the_weights_sum(report):
    """Of what the first loop adds its shards' gradients into."""
    (add,) = [op for op in loops(report)[0].target.body.ops if is_product(op) and op.writes]
    return add.result.dtype


def test_a_few_shards_sum_a_weights_gradient_in_16_bits():
    report = assert_same_as_eager(Head(), *batch(), short_sums=True)
    assert type_of_the_weights_sum(report) is torch.bfloat16
    assert [loop.shards for loop in report.loops] == [8]


@pytest.mark.usefixtures("in_one_loop")
def test_by_default_no_sum_is_kept_in_16_bits():
    assert type_of_the_weights_sum(assert_same_as_eager(Head(), *batch(), executor="aten")) is torch.float32


def test_a_longer_batch_gets_longer_shards_and_no_more_of_them():
    model = lowtide.apply_passes(Head(), strict=True, short_sums=True)
    with torch.device("meta"):
        model, short, long = model.to("meta"), batch(), batch(TOKENS + 70)
    for tensor in (*short, *long):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    (loop,) = loops(lowtide.explain(model, *short))
    assert loop.target.rows_in(TOKENS) == 32
    assert loop.target.rows_in(8 * 200) == 200
    assert [loop.shards for loop in lowtide.explain(model, *long).loops] == [8]


@pytest.mark.usefixtures("in_one_loop")
def test_torchs_own_switch_keeps_the_sum_in_float32():
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    try:
        report = assert_same_as_eager(Head(), *batch(), executor="aten", short_sums=True)
    finally:
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    assert type_of_the_weights_sum(report) is torch.float32


class Weighted(Head):
    def forward(self, hidden, labels, advantages):
        return (F.cross_entropy(self.head(hidden).float(), labels, reduction="none") * advantages).mean()


def test_rows_with_weights_of_their_own_are_summed_in_float32():
    advantages = torch.linspace(-1, 1, TOKENS)
    assert "short_sums" not in fired(
        assert_same_as_eager(Weighted(), *batch(), advantages, executor="aten", short_sums=True)
    )


def test_the_gradient_of_a_float32_weight_is_summed_in_float32():
    class Mixed(Head):
        def forward(self, hidden, labels):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(hidden, labels)

    assert "short_sums" not in fired(assert_same_as_eager(Mixed().float(), *batch(), executor="aten", short_sums=True))


@pytest.mark.parametrize("options", [{"shard_size": 100}, {"disable": ["short_sums"]}], ids=str)
@pytest.mark.usefixtures("in_one_loop")
def test_an_option_keeps_the_sum_in_float32(options):
    report = assert_same_as_eager(Head(), *batch(), executor="aten", short_sums=True, **options)
    assert type_of_the_weights_sum(report) is torch.float32


def both_ways(logits, labels):
    return F.cross_entropy(logits.T, labels) + F.cross_entropy(logits, labels)


@pytest.mark.parametrize("loss", [F.cross_entropy, both_ways])
def test_the_gradient_of_the_logits_is_made_after_a_fence(loss):
    report = assert_same_as_eager(Head(loss), *batch(VOCAB), shard_size=70)
    body = loops(report)[-1].target.body
    (fence,) = filter(is_fence, body.ops)
    before, after = body.ops[: body.position[fence]], body.ops[body.position[fence] :]
    made = {value for op in before for value in op.values if not op.is_view}
    wide = [value for op in after for value in op.operands if value in made and VOCAB in value.shape[1:]]
    assert {body.producer[value].name for value in wide} == {"mm"}
