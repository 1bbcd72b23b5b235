"""A 16-bit weight's gradient that is rounded once, with no float32 copy of it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.policy import changed_policy
from lowtide.search.pick import preferring
from tests.helpers import assert_same_as_eager
from tests.test_fx import assert_the_plan_as_fx_gives_the_drivers_results

TOKENS, WIDTH, VOCAB = 700, 48, 1003


class Head(nn.Module):
    def __init__(self, transposed=False, dtype=torch.bfloat16):
        super().__init__()
        weight = torch.randn(VOCAB, WIDTH, dtype=dtype) / WIDTH**0.5
        self.weight, self.transposed = nn.Parameter(weight.T.contiguous() if transposed else weight), transposed

    def forward(self, hidden, labels):
        logits = hidden @ self.weight if self.transposed else F.linear(hidden, self.weight)
        # In parts, so that ATen's calls leave the numbers of each row between them, as generated code does.
        logits = logits.flatten(0, -2).float()
        shifted = logits - logits.detach().amax(1, keepdim=True)
        return (shifted.exp().sum(1).log() - (shifted * F.one_hot(labels.flatten(), VOCAB)).sum(1)).mean()


class Plain(Head):
    def forward(self, hidden, labels):
        return F.cross_entropy(F.linear(hidden, self.weight).flatten(0, -2).float(), labels.flatten())


def cancelling_batch(shape=(TOKENS,), dtype=torch.bfloat16):
    """Labels in order and hidden states far from zero, so a running sum grows far beyond the whole."""
    labels = torch.randint(VOCAB, shape).flatten().sort().values.view(shape)
    return (torch.randn(*shape, WIDTH) + 3).to(dtype).requires_grad_(), labels


@pytest.fixture(params=["half of bfloat16", "makes bfloat16"], ids=["half", "all"])
def chosen(request):
    """Have the search take this plan, which at these sizes saves too little to be chosen."""
    is_wanted = preferring(lambda setting: any(request.param in each.detail for each in setting.candidate.rewrites))
    with is_wanted, changed_policy(worthwhile=0):
        yield


def loop_extents(report):
    return [loop.extent for loop in report.loops]


def test_a_cross_entropy_under_generated_code(chosen):
    report = assert_same_as_eager(Plain(), *cancelling_batch((7, 100)), budget="min", shard_size=90)
    assert loop_extents(report) in ([TOKENS, VOCAB], [TOKENS, VOCAB - 496])


@pytest.mark.parametrize("disable", [[], ["defer_scale"]], ids=["in forward", "in backward"])
def test_any_loss_by_rows(chosen, disable):
    assert_same_as_eager(Head(), *cancelling_batch(), executor="aten", budget="min", shard_size=90, disable=disable)


@pytest.mark.parametrize("chosen", ["makes bfloat16"], indirect=True)
def test_a_weight_that_is_stored_transposed(chosen):
    report = assert_same_as_eager(Head(True), *cancelling_batch(), executor="aten", budget="min", shard_size=90)
    assert loop_extents(report) == [TOKENS, VOCAB]


@pytest.mark.parametrize("chosen", ["half of float16"], indirect=True)
def test_float16_with_a_scaled_loss(chosen):
    call = Head(dtype=torch.float16), *cancelling_batch(dtype=torch.float16)
    assert_same_as_eager(*call, upstream=1024, executor="aten", budget="min", shard_size=90)


def test_a_second_backward_gets_the_same_gradient(chosen):
    model = lowtide.apply_passes(Head(), executor="aten", budget="min", shard_size=90, strict=True)
    loss = model(*cancelling_batch())
    first, second = (torch.autograd.grad(3 * loss, model.weight, retain_graph=keep)[0] for keep in (True, False))
    assert first.abs().sum() > 0
    assert torch.equal(first, second)


def test_the_plan_as_fx(chosen):
    model, (hidden, labels) = Head(), cancelling_batch()
    inputs, options = (hidden, model.weight, labels), {"budget": "min", "shard_size": 90}

    def loss_of(hidden, weight, labels):
        return torch.func.functional_call(model, {"weight": weight}, (hidden, labels))

    assert "for_each_shard_1" in assert_the_plan_as_fx_gives_the_drivers_results(loss_of, inputs, **options)


def test_a_changing_number_of_tokens(chosen):
    model, plain = lowtide.apply_passes(Head(), executor="aten", budget="min", shard_size=90, strict=True), Head()
    plain.load_state_dict(model.state_dict())
    for tokens in (TOKENS, 650, 333):
        batch = cancelling_batch((tokens,))
        ours, eager = (torch.autograd.grad(each(*batch), each.weight)[0].float() for each in (model, plain))
        assert (ours - eager).norm() <= 2**-8 * eager.norm()
