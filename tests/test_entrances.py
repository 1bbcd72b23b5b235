"""The one line holds however a model is entered, and compiles no more than it must."""

import copy
import functools
import pickle
from types import MethodType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import lowtide
from lowtide.measure.meter import working_bytes
from lowtide.runtime.recording import recording
from tests.helpers import assert_prepared_same_as_eager

OPTIONS = {"executor": "aten", "strict": True, "budget": "min"}
VOCAB, WIDTH = 2000, 16


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, tokens):
        return functools.reduce(lambda x, layer: layer(x).tanh(), self.layers, self.words(tokens))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = Backbone(), nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens, cache=None):
        return self.head(self.backbone(tokens))


def loss_of(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


class Trainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def forward(self, tokens):
        return loss_of(self.model(tokens), tokens)


def with_passes(model):
    return lowtide.apply_passes(model, **OPTIONS)


def replaced(model):
    model.forward = MethodType(lambda self, tokens: self.head(self.backbone(tokens)), model)
    return model


def wrapped(model):
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda *args: inner(*args).float())
    return model


def pickled(model):
    return pickle.loads(pickle.dumps(model))


WAYS = {
    "replaced afterwards": (with_passes, replaced),
    "replaced before": (replaced, with_passes),
    "wrapped afterwards": (with_passes, wrapped),
    "wrapped before": (wrapped, with_passes),
    "a deep copy": (with_passes, copy.deepcopy, replaced),
    "a pickle": (with_passes, pickled, replaced),
    "applied again": (with_passes, wrapped, with_passes),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_saving_holds(way):
    def prepare(trainer):
        trainer.model = functools.reduce(lambda model, change: change(model), WAYS[way], trainer.model)
        return trainer

    tokens = torch.randint(VOCAB, (4, 256))
    trainer, *_ = assert_prepared_same_as_eager(prepare, Trainer(), (tokens,), {}, 0.37)
    assert working_bytes(lambda: trainer(tokens).backward()) < 2 * tokens.numel() * VOCAB
    assert len(lowtide.explain(trainer.model).plans) == 3  # the backbone, the head with the loss, and its gradient


def test_parts_can_be_left_alone():
    model = lowtide.apply_passes(with_passes(Model()), disable=["submodules"])
    assert [name for name, part in model.named_modules() if "forward" in vars(part)] == [""]


def test_a_second_derivative_through_a_part_is_eagers(monkeypatch):
    monkeypatch.setattr(lowtide.errors, "_warned", set())

    def penalised(model, x):
        torch.manual_seed(1)
        (slope,) = torch.autograd.grad((score := model["critic"](x)).square().sum(), x, create_graph=True)
        (score.mean() + slope.square().sum()).backward()
        return [weight.grad for weight in model.parameters()], list(model.buffers()), torch.rand(())

    critic = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 1))
    eager, x = nn.ModuleDict({"critic": critic}), torch.randn(16, 4, requires_grad=True)
    with pytest.warns(lowtide.LowtideWarning, match="create_graph"):
        actual = penalised(with_passes(copy.deepcopy(eager)), x)
    torch.testing.assert_close(actual, penalised(eager, x))


@pytest.mark.parametrize(
    ("length", "cache", "graphs"), [(4, None, 0), (256, SimpleNamespace(keys=[]), 0), (256, None, 1)]
)
def test_a_light_call_without_gradients_runs_eagerly(length, cache, graphs):
    model, tokens = with_passes(copy.deepcopy(eager := Model())), torch.randint(VOCAB, (4, length))
    with torch.no_grad(), recording() as recorded:
        logits = model(tokens, cache)
    assert len(recorded.runs) == graphs
    assert any(refusal.rule == "light_calls" for refusal in recorded.refusals) == (not graphs)
    torch.testing.assert_close(logits, eager(tokens))


def compilations(model, calls):
    counters.clear()
    for call in calls:
        model(**call).loss.backward()
    return counters["stats"]["unique_graphs"]


def tiny_config(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers, transformers.AutoConfig.for_model(kind, vocab_size=50, pad_token_id=0, **sizes)


def test_switching_checkpointing_on_at_every_step_compiles_once():
    transformers, config = tiny_config("llama")
    model = lowtide.apply_passes(transformers.AutoModelForCausalLM.from_config(config), executor="aten")
    tokens, hooks = torch.randint(50, (4, 8)), model.get_input_embeddings()._forward_hooks

    def calls():
        for _ in range(3):
            model.enable_input_require_grads()
            keys = list(hooks)
            yield {"input_ids": tokens, "labels": tokens, "use_cache": False}
            assert list(hooks) == keys

    assert compilations(model, calls()) == 1
    assert len(hooks) == 3


def test_other_hooks_run_as_often_as_they_are_registered():
    model, tokens = Model(), torch.randint(VOCAB, (4, 8))
    for _ in range(2):
        model.backbone.words.register_forward_hook(lambda module, inputs, output: 2 * output)
    expected = model(tokens)
    torch.testing.assert_close(lowtide.apply_passes(model, **OPTIONS)(tokens), expected)


def test_a_classifier_settles_once_it_has_filled_in_its_default():
    transformers, config = tiny_config("bert")
    model = lowtide.apply_passes(transformers.AutoModelForSequenceClassification.from_config(config), executor="aten")
    call = {"input_ids": torch.randint(50, (4, 8)), "labels": torch.tensor([0, 1, 1, 0])}
    assert compilations(model, [call] * 3) == 2
    assert config.problem_type == "single_label_classification"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_padded_batches_compile_once(kind):
    transformers, config = tiny_config(kind)
    model = lowtide.apply_passes(transformers.AutoModelForCausalLM.from_config(config), executor="aten")

    def padded(length, shortest):
        tokens, mask = torch.randint(50, (4, length)), torch.ones(4, length, dtype=torch.long)
        mask[0, shortest:] = 0
        return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}

    lengths = [(20, 9), (16, 5), (23, 23), (4, 2), (40, 7), (32, 8), (129, 3)]
    assert compilations(model, [padded(*each) for each in lengths]) == 1
