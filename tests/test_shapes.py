"""Batch and sequence lengths that change from step to step."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.capture import backend
from lowtide.execute import generated as kernels
from lowtide.measure.meter import working_bytes

VOCAB, WIDTH = 2000, 8


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        logits = self.head(self.embedding(tokens))
        return F.cross_entropy(logits[:, :-1].reshape(-1, VOCAB), tokens[:, 1:].reshape(-1)), logits


def step(model, tokens):
    model.zero_grad()
    loss, logits = model(tokens)
    loss.backward()
    return loss.detach(), logits, [weight.grad for weight in model.parameters()]


@pytest.fixture
def captures(monkeypatch):
    graphs, compile_graph = [], backend._compile
    monkeypatch.setattr(backend, "_compile", lambda *args: graphs.append(None) or compile_graph(*args))
    return graphs


@pytest.mark.parametrize("executor", ["aten", pytest.param("inductor", marks=pytest.mark.slow)])
def test_fifty_shapes_compile_at_most_three_times_and_keep_the_saving(executor, captures):
    eager = Model()
    model = lowtide.apply_passes(copy.deepcopy(eager), executor=executor, strict=True)
    shapes = random.Random(0).sample([(batch, length) for batch in range(2, 9) for length in range(60, 130)], 50)
    for index, shape in enumerate(shapes):
        tokens = torch.randint(VOCAB, shape)
        torch.testing.assert_close(step(model, tokens), step(eager, tokens))
        if index == 9:
            segments = kernels.counts["compiled"]
    assert len(captures) <= 3
    assert kernels.counts["compiled"] - segments <= 3  # a last shard of one row has code of its own
    tokens = torch.randint(VOCAB, (8, 128))
    assert working_bytes(lambda: step(model, tokens)) < working_bytes(lambda: step(eager, tokens)) / 5


def test_a_last_shard_of_any_size(captures):
    eager = Model()
    model = lowtide.apply_passes(copy.deepcopy(eager), executor="aten", shard_size=8, strict=True)
    for length in range(3, 20):
        tokens = torch.randint(VOCAB, (3, length))
        torch.testing.assert_close(step(model, tokens), step(eager, tokens))
    assert len(captures) == 2


def test_a_plan_made_for_tiny_shapes_is_not_kept_for_large_ones():
    model = lowtide.apply_passes(Model(), executor="aten", strict=True)
    for shape in [(2, 3), (3, 4), (8, 200)]:
        step(model, tokens := torch.randint(VOCAB, shape))
    assert working_bytes(lambda: step(model, tokens)) < 4 * tokens.numel() * VOCAB / 2


def test_a_byte_budget_holds_as_shapes_grow():
    model = lowtide.apply_passes(Model(), executor="aten", budget="3MiB", strict=True)
    for length in (5, 9, 40, 300):
        step(model, tokens := torch.randint(VOCAB, (4, length)))
        assert working_bytes(lambda: step(model, tokens)) < 3 << 20


def test_folded_matmuls_follow_the_batch():
    weight = torch.randn(2, 16, 16, requires_grad=True)

    def loss(x):
        return (x @ weight).tanh().sum() / x.shape[0]

    compiled = torch.compile(loss, backend="lowtide", dynamic=True, options={"executor": "aten", "strict": True})
    for batch in (16, 5, 2, 1, 33):
        x = torch.randn(batch, 2, 3, 16)
        torch.testing.assert_close(*(torch.autograd.grad(function(x), weight) for function in (compiled, loss)))


class Scored(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.head, self.loss = nn.Linear(WIDTH, VOCAB), loss

    def forward(self, hidden, *rest):
        return self.loss(self.head(hidden), *rest)


def flat_loss(logits, labels):
    return F.cross_entropy(logits.reshape(-1, VOCAB), labels.reshape(-1))


def gathered_loss(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels[..., None]).mean()


def halves_loss(logits, labels):
    first, second = logits.log_softmax(-1).gather(-1, labels[..., None]).sum((1, 2)).chunk(2)
    return F.softplus(0.01 * (first - second)).mean()


def labels(*shape):
    return torch.randint(VOCAB, shape)


# A loss on logits of [b, t, VOCAB], and the other inputs that it takes.
SPELLINGS = {
    "labels with symbols of their own": (flat_loss, lambda b, t: [labels(b, t)]),
    "flat labels": (flat_loss, lambda b, t: [labels(b * t)]),
    "labels in other rows": (flat_loss, lambda b, t: [labels(b // 2, 2 * t)]),
    "shifted outside": (lambda z, y: flat_loss(z[:, :-1], y), lambda b, t: [labels(b, t - 1)]),
    "gathered": (gathered_loss, lambda b, t: [labels(b, t)]),
    "in halves": (halves_loss, lambda b, t: [labels(b, t)]),
    "after a prompt": (lambda z, y, p: flat_loss(z[:, p:], y), lambda b, t: [labels(b, t - t // 7), t // 7]),
    "the last few": (lambda z, y: gathered_loss(z[:, -y.shape[1] - 1 : -1], y), lambda b, t: [labels(b, t - t // 5)]),
    "cut to a limit": (lambda z, y: flat_loss(z[:, :4096], y[:, :4096]), lambda b, t: [labels(b, t)]),
    "in groups": (lambda z, y: flat_loss(z.view(len(z), -1, 4, VOCAB).tanh(), y), lambda b, t: [labels(b, t)]),
    "soft targets": (
        lambda z, x: F.cross_entropy(z.flatten(0, 1), x.repeat(1, 1, VOCAB // 4).softmax(-1).flatten(0, 1)),
        lambda b, t: [torch.randn(b, t, 4)],
    ),
}


def gradients(model, *inputs):
    loss = model(*inputs)
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.filterwarnings("error::lowtide.LowtideWarning")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_symbolic_sizes_split_as_numbers_do(spelling):
    loss, rest = SPELLINGS[spelling]
    eager, peaks = Scored(loss), []
    model = lowtide.apply_passes(copy.deepcopy(eager), executor="aten", strict=True)
    for b, t in [(8, 96), (6, 44), (8, 96)]:
        inputs = torch.randn(b, t, WIDTH), *rest(b, t)
        torch.testing.assert_close(gradients(model, *inputs), gradients(eager, *inputs))
        peaks.append(working_bytes(partial(gradients, model, *inputs)))
    static, short, symbolic = peaks
    assert short <= static + (1 << 20)
    assert symbolic <= 1.2 * static < working_bytes(partial(gradients, eager, *inputs)) / 2


def test_a_fixed_number_of_tokens_in_changing_rows():
    model = lowtide.apply_passes(Scored(flat_loss), executor="aten", strict=True)
    for rows in (4, 8, 16):
        gradients(model, *(inputs := (torch.randn(rows, 768 // rows, WIDTH), labels(768))))
        assert working_bytes(partial(gradients, model, *inputs)) < 4 * 768 * VOCAB / 2


def test_sizes_that_were_equal_by_chance_may_part(captures):
    eager = Scored(gathered_loss)
    model = lowtide.apply_passes(copy.deepcopy(eager), executor="aten", shard_size=16, strict=True)
    for logits, picked in [((3, 9), (3, 9)), ((4, 11), (4, 11)), ((5, 12), (3, 10)), ((5, 12), (5, 12))]:
        inputs = torch.randn(*logits, WIDTH), labels(*picked)
        torch.testing.assert_close(gradients(model, *inputs), gradients(eager, *inputs))
    assert len(captures) == 2


def test_heavy_weights_do_not_hide_that_a_plan_is_outgrown():
    def prepared():
        model = Scored(flat_loss)
        model.register_buffer("table", torch.randn(1 << 21, WIDTH))
        model.forward = lambda tokens: flat_loss(model.head(F.embedding(tokens, model.table)), tokens)
        return lowtide.apply_passes(model, executor="aten", strict=True)

    grown, fresh, tokens = prepared(), prepared(), labels(8, 128)
    for shape in [(2, 3), (3, 4), tokens.shape]:
        gradients(grown, labels(*shape))
    gradients(fresh, tokens)
    assert working_bytes(lambda: gradients(grown, tokens)) <= 1.2 * working_bytes(lambda: gradients(fresh, tokens))


def test_a_shape_that_cannot_meet_the_budget_raises_every_time():
    model = lowtide.apply_passes(Scored(flat_loss), executor="aten", budget="1MiB", strict=True)
    for b, t in [(2, 8), (3, 40), (60, 500), (60, 500), (4, 200)]:
        inputs = torch.randn(b, t, WIDTH), labels(b, t)
        held = sum(x.nbytes for x in (*inputs, *model.parameters()))
        if held > 1 << 20:
            with pytest.raises(lowtide.BudgetError):
                gradients(model, *inputs)
        else:
            gradients(model, *inputs)
            assert held + working_bytes(partial(gradients, model, *inputs)) <= 1 << 20


def test_a_recompilation_that_loses_the_saving_warns_once_with_the_cause():
    def loss(logits, labels):
        return flat_loss(F.rrelu(logits, training=True) if len(logits) % 2 else logits, labels)

    model = lowtide.apply_passes(Scored(loss), executor="aten")
    with pytest.warns(lowtide.LowtideWarning) as caught:  # noqa: PT031
        for b, t in [(8, 100), (7, 100), (7, 90), (9, 200)]:
            gradients(model, torch.randn(b, t, WIDTH), labels(b, t))
    (message,) = (str(each.message) for each in caught if each.category is lowtide.LowtideWarning)
    assert "lost most of the saving" in message
    assert "draws random numbers" in message
    assert "test_shapes.py" in message


@pytest.mark.filterwarnings("error::lowtide.LowtideWarning")
def test_a_batch_too_short_to_shard_and_an_evaluation_do_not_warn():
    model = lowtide.apply_passes(Scored(flat_loss), executor="aten")
    for b, t in [(8, 100), (2, 3), (1, 1)]:
        gradients(model, torch.randn(b, t, WIDTH), labels(b, t))
    with torch.no_grad():
        model(torch.randn(8, 100, WIDTH), labels(8, 100))


def tiny_transformer(kind):
    import transformers

    layer = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCAB, **layer))
    if kind == "masked":
        return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCAB, **layer))
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCAB, **sizes))


def padded(b, t):
    tokens, mask = labels(b, t), torch.ones(b, t, dtype=torch.long)
    mask[0, t // 2 :] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    for tensor in inputs.values():
        torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])
    return inputs


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "whole"), [("llama", False), ("masked", True), ("t5", False)])
def test_a_padded_batch_whose_rows_and_length_both_change(kind, whole):
    def stepper(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(inputs):
            (loss := model(**inputs).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    eager = tiny_transformer(kind).eval()
    model, options = copy.deepcopy(eager), {"executor": "aten", "strict": True}
    ours = lowtide.apply_passes(stepper(model), **options) if whole else stepper(lowtide.apply_passes(model, **options))
    for inputs in (padded(6, 90), padded(3, 50)):
        torch.testing.assert_close(ours(inputs), stepper(eager)(inputs))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    inputs = padded(6, 90)
    assert working_bytes(lambda: ours(inputs)) < working_bytes(lambda: stepper(eager)(inputs)) / 3
