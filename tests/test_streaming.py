"""Training with weights, gradients and state on the host, on a CPU."""

import copy
import signal
from functools import partial

import pytest
import torch
from torch import nn, optim

import lowtide
from golden.optimizers import Lion
from lowtide.hosting import homes, pieces
from lowtide.hosting.tensor import Hosted, cell_of
from lowtide.measure.meter import working_bytes
from lowtide.policy import changed_policy
from tests.training import Deep, assert_trains_like_eager, batch, compiled, trainer, usual_step

ALL = ["weights", "gradients", "optimizer"]
DATA = batch(width=256)
CLOSE = partial(torch.testing.assert_close, rtol=2e-4, atol=2e-5)


def clipped_step(t, x, y):
    for rows in (slice(3), slice(3, None)):
        t.model(x[rows], y[rows]).backward()
    t.log["norm"] = nn.utils.clip_grad_norm_(t.model.parameters(), 0.1)
    t.log["read"] = t.model.layers[0].weight.grad.abs().sum()
    t.optimizer.step()
    t.scheduler.step()
    t.optimizer.zero_grad()


def twins(optimizer, depth=2, **options):
    """An eager trainer, and one with the line on its model."""
    schedule = partial(optim.lr_scheduler.ExponentialLR, gamma=0.9)
    eager, t = (trainer(optimizer, schedule, partial(Deep, depth)) for _ in range(2))
    compiled(t.model, **options)
    return eager, t


class Momentum(optim.SGD):
    """lowtide cannot know that a step of the user's own treats each weight separately."""

    def __init__(self, weights):
        super().__init__(weights, lr=0.1, momentum=0.9)

    def step(self):
        super().step()


def in_groups(weights):
    first, *others = weights
    return optim.AdamW([{"params": [first], "lr": 0.01, "amsgrad": True}, {"params": others}], eps=1e-4, fused=True)


@pytest.mark.parametrize(
    ("offload", "optimizer", "depth", "executor"),
    [
        (ALL, in_groups, 6, "aten"),
        (ALL, partial(optim.SGD, lr=0.1, momentum=0.9), 4, "inductor"),
        (ALL, Momentum, 2, "aten"),
        ("weights", in_groups, 2, "aten"),
        ("gradients", in_groups, 2, "aten"),
    ],
)
def test_the_line_on_the_model(offload, optimizer, depth, executor):
    eager, t = twins(optimizer, depth, offload=offload, executor=executor)
    for index in range(3):
        for each in (eager, t):
            clipped_step(each, *batch(index, width=256))
    CLOSE({**t.state(), "rates": 0}, {**eager.state(), "rates": 0}, allow_subclasses=True)
    t.model(*DATA).backward()
    weight = t.model.layers[0].weight
    state = [each for each in t.optimizer.state[weight].values() if getattr(each, "ndim", 0)]
    placed = {"weights": [weight], "gradients": [weight.grad], "optimizer": state}
    assert {kind for kind, each in placed.items() if all(isinstance(x, Hosted) for x in each)} == set(ALL) & (
        {offload} if isinstance(offload, str) else {*offload}
    )


@pytest.mark.parametrize("name", pieces._WEIGHT_BY_WEIGHT)
def test_each_stock_optimizer_in_pieces(name):
    eager, t = twins(getattr(optim, name), 1, offload=ALL)
    for _ in range(3):
        gradient = torch.randn(256, 256)
        for each in (eager, t):
            each.model.layers[0].weight.grad = gradient.clone()
            each.optimizer.step()
    torch.testing.assert_close(t.model.state_dict(), eager.model.state_dict())
    torch.testing.assert_close(*(each.optimizer.state_dict()["state"] for each in (t, eager)))


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_and_unscales(fused):
    pair = twins(partial(optim.AdamW, eps=1e-4, fused=fused), offload=ALL)
    for t in pair:
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for factor in (1, torch.inf, 1):
            t.optimizer.zero_grad()
            scaler.scale(factor * t.model(*DATA)).backward()
            scaler.step(t.optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
    CLOSE(*([(x.detach() + 0, x.grad + 0) for x in t.model.parameters()] for t in pair))


def test_a_step_holds_a_few_layers_and_reuses_its_homes():
    _, t = twins(optim.AdamW, 24, offload=ALL)
    for _ in range(2):
        clipped_step(t, *DATA)
    before = homes.taken["files"]
    assert working_bytes(lambda: clipped_step(t, *DATA)) < 6 * Deep.LAYER_BYTES
    assert homes.taken["files"] == before


def test_clipping_fetches_no_gradient():
    _, t = twins(optim.AdamW, offload="gradients")
    t.model(*DATA).backward()
    cell = cell_of(t.model.layers[0].weight.grad)
    before = cell.home.clone()
    cell.home.fill_(torch.nan)
    assert nn.utils.clip_grad_norm_(t.model.parameters(), 1e-3).isfinite()
    cell.home.copy_(before)
    CLOSE(nn.utils.get_total_norm([each.grad for each in t.model.parameters()]), torch.tensor(1e-3))


@pytest.mark.parametrize(("optimizer", "depth"), [(optim.AdamW, 6), (Lion, 2)])
def test_a_whole_step_sends_no_gradient(optimizer, depth):
    parts = {"optimizer": optimizer, "model": partial(Deep, depth), "width": 256, "steps": 3}
    _, report = assert_trains_like_eager(options={"offload": ALL}, **parts)
    moments = 2 if optimizer is optim.AdamW else 1
    assert report.plans[0].estimate.linked <= (4 + 2 * moments) * depth * Deep.LAYER_BYTES


def test_frozen_weights_of_a_function_and_of_the_backend():
    options = {"executor": "aten", "offload": "weights"}
    for wrap in (partial(compiled, **options), partial(torch.compile, backend="lowtide", options=options)):
        model, x = Deep(3).requires_grad_(False), DATA[0].clone().requires_grad_()
        expected = torch.autograd.grad(model(x, DATA[1]), x)
        CLOSE(torch.autograd.grad(wrap(model.forward)(x, DATA[1]), x), expected)
        assert all(isinstance(each, Hosted) for each in model.parameters())


@pytest.mark.parametrize(
    ("layers", "moved"), [(80, []), (50, ["optimizer"]), (22, ["optimizer", "gradients"]), (8, ALL[::-1])]
)
def test_a_budget_moves_only_what_it_must(layers, moved):
    with changed_policy(least_moved_bytes=Deep.LAYER_BYTES):
        eager, t = twins(partial(optim.AdamW, eps=1e-4), 14, budget=layers * Deep.LAYER_BYTES)
        for each in (eager, t, eager, t):
            usual_step(each, *DATA)
        t.model(*DATA).backward()
    weight = t.model.layers[0].weight
    placed = {"optimizer": t.optimizer.state[weight]["exp_avg"], "gradients": weight.grad, "weights": weight}
    assert [kind for kind, each in placed.items() if isinstance(each, Hosted)] == moved
    CLOSE(t.model.state_dict(), eager.model.state_dict())


def test_weights_leave_when_no_plan_fits_beside_them():
    model, (x, y) = Deep(14).requires_grad_(False), batch(rows=128, width=256)
    expected = torch.autograd.grad(model(x.requires_grad_(), y), x)
    with changed_policy(least_moved_bytes=Deep.LAYER_BYTES):
        compiled(model, budget=15 * Deep.LAYER_BYTES)
        assert not isinstance(model.layers[0].weight, Hosted)
        CLOSE(torch.autograd.grad(model(x, y), x), expected)
    assert isinstance(model.layers[0].weight, Hosted)


def test_min_moves_nothing_unasked(monkeypatch):
    monkeypatch.setattr("lowtide.runtime.placement.free_bytes", lambda _: 0)
    with changed_policy(least_moved_bytes=Deep.LAYER_BYTES):
        for budget, is_moved in (("min", False), (None, True)):
            _, t = twins(optim.AdamW, 4, budget=budget)
            usual_step(t, *DATA)
            assert isinstance(t.optimizer.state[t.model.layers[0].weight]["exp_avg"], Hosted) is is_moved


def test_ctrl_c_waits_for_the_whole_update(monkeypatch, request):
    # A job in the background starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    eager, t = twins(partial(optim.Adam, eps=1e-4), offload=ALL)
    step_on = pieces.step_on
    monkeypatch.setattr(pieces, "step_on", lambda *call: (signal.raise_signal(signal.SIGINT), step_on(*call)))
    usual_step(eager, *DATA)
    with pytest.raises(KeyboardInterrupt):
        usual_step(t, *DATA)
    CLOSE(t.model.state_dict(), eager.model.state_dict())


def test_other_backwards_and_explain():
    eager, t = twins(optim.SGD, offload=ALL)
    results = []
    for each in (eager, t):
        weights = list(each.model.parameters())
        first = torch.autograd.grad(each.model(*DATA), weights, create_graph=True)
        results.append(torch.autograd.grad(sum(x.square().sum() for x in first), weights))
    CLOSE(*results)
    lowtide.verify(t.model, *DATA)
    assert isinstance(t.model.layers[0].weight, Hosted)
    CLOSE(t.model.state_dict(), eager.model.state_dict())


def test_a_language_model_generates_merges_and_keeps_its_logits(tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4096, use_cache=False, **sizes))
    expected = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"))
    model, tokens = compiled(copy.deepcopy(expected), offload="weights"), torch.randint(4096, (8, 64))
    results = []
    for each in (expected, model):
        output = each(input_ids=tokens, labels=tokens)
        output.loss.backward()
        outside = each(input_ids=tokens).logits.logsumexp(-1).mean()
        each.get_output_embeddings().weight.data.mul_(2)
        words = each.generate(input_ids=tokens[:1, :4], max_new_tokens=3, do_sample=False, use_cache=True)
        each.merge_and_unload().save_pretrained(tmp_path)
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
        results.append((output.logits + 0, outside, words, copy.deepcopy(saved)))
    CLOSE(*results)
    assert isinstance(model.get_base_model().model.layers[0].self_attn.q_proj.weight, Hosted)


def test_quantised_weights():
    layers = pytest.importorskip("bitsandbytes.nn")
    model = nn.Sequential(*(layers.Linear4bit(256, 256, False, torch.float32, False, "nf4") for _ in range(2)))
    model.to("cpu")  # which quantises
    x = DATA[0].clone().requires_grad_()
    expected, saved = torch.autograd.grad(model(x).square().sum(), x), copy.deepcopy(model.state_dict())
    CLOSE(torch.autograd.grad(compiled(model, offload="weights")(x).square().sum(), x), expected)
    assert isinstance(model[0].weight, Hosted)
    assert isinstance(model[0].weight, layers.Params4bit)
    assert len(lowtide.explain(model, x).plans) == 1
    torch.testing.assert_close(model.state_dict(), saved)
