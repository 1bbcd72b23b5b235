"""Gradients reach their hooks while the compiled backward is still running."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lowtide
from lowtide.measure.meter import working_bytes

WIDTH, CLASSES = 128, 50


class Deep(nn.Module):
    def __init__(self, width=WIDTH, layers=4):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(CLASSES, width), nn.Linear(width, CLASSES)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(layers)
        )

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), tokens.flatten().roll(1))


class Matmuls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "mm" in func.__name__
        return func(*args, **kwargs or {})


def tokens_of(rows, length=64):
    return torch.randint(CLASSES, (rows, length), generator=torch.Generator().manual_seed(rows))


def compiled(model, **options):
    return lowtide.apply_passes(model, **{"executor": "aten", "strict": True, **options})


def hooks_in_order(model, tokens):
    """Each weight's name as its hook fires, with the matmuls that backward has run by then."""
    fired, matmuls = [], Matmuls()
    handles = [
        weight.register_hook(lambda _, name=name: fired.append((name, matmuls.count)))
        for name, weight in model.named_parameters()
    ]
    loss = model(tokens)
    with matmuls:
        (3 * loss).backward()
    for handle in handles:
        handle.remove()
    return [name for name, _ in fired], [count for _, count in fired]


def assert_same_gradients(model, eager):
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-6)


def rules_of(model):
    return {each.rule for each in lowtide.explain(model).rewrites}


@pytest.mark.parametrize(
    ("options", "rule"),
    [({"budget": "1GiB"}, None), ({"budget": "min", "disable": ["parts"]}, "shard"), ({"budget": "min"}, "parts")],
)
def test_hooks_fire_once_in_eagers_order_and_in_the_middle(options, rule):
    model, eager = compiled(Deep(), **options), Deep()
    for rows in (32, 21):  # the second has a short last part, and adds to the first's gradients
        names, counts = hooks_in_order(model, tokens_of(rows))
        assert names == hooks_in_order(eager, tokens_of(rows))[0]
        by_layer = [counts[names.index(f"blocks.{layer}.3.weight")] for layer in (3, 2, 1, 0)]
        assert by_layer == sorted(set(by_layer))
        assert_same_gradients(model, eager)
    assert rule is None or rule in rules_of(model)


@pytest.mark.slow
@pytest.mark.parametrize("disable", [[], ["parts"], ["defer_scale"]])
def test_and_so_they_do_in_generated_code(disable):
    model, eager = compiled(Deep(), budget="min", executor="inductor", disable=disable), Deep()
    for rows in (32, 21):
        names, counts = hooks_in_order(model, tokens_of(rows))
        assert sorted(names) == sorted(hooks_in_order(eager, tokens_of(rows))[0])
        assert len(set(counts)) >= 4
        assert_same_gradients(model, eager)


def updated_in_backward(model):
    for weight in model.parameters():
        optimizer = torch.optim.SGD([weight], lr=0.5, momentum=0.9)

        def update(_, optimizer=optimizer):
            optimizer.step()
            optimizer.zero_grad()

        weight.register_post_accumulate_grad_hook(update)
    return model


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize(
    ("width", "rows"), [(256, 6), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(256, 1), (64, 32)])]
)
def test_an_optimizer_in_backward_gives_eagers_weights_in_no_more_memory(budget, width, rows):
    model, eager = compiled(updated_in_backward(Deep(width)), budget=budget), updated_in_backward(Deep(width))
    steps = [partial(lambda each: each(tokens_of(rows)).backward(), each) for each in (model, eager)]
    for step in 2 * steps:
        step()
    ours, theirs = map(working_bytes, steps)
    assert ours <= theirs
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.fixture(scope="module")
def hooked():
    model = compiled(Deep(), budget="min")
    model.head.weight.register_hook(lambda _: None)
    return model


def test_a_kept_graph_some_gradients_and_a_batch_of_them(hooked):
    def gradients(model):
        loss, weights = model(tokens_of(32)), [model.blocks[2][1].weight, model.head.bias]
        some = torch.autograd.grad(loss, weights, retain_graph=True)
        batch = torch.autograd.grad(loss, weights, torch.tensor([1.0, -2.0]), retain_graph=True, is_grads_batched=True)
        return some, batch, torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(gradients(hooked), gradients(Deep()), rtol=1e-4, atol=1e-6)


def test_a_hook_that_raises_leaves_no_paused_backward_behind(hooked):
    def fail(gradient):
        seen.append(weakref.ref(gradient.untyped_storage()))
        raise KeyError("in the hook")

    seen, eager = [], Deep()
    with hooked.blocks[2][1].weight.register_hook(fail), pytest.raises(KeyError, match="in the hook"):
        hooked(tokens_of(32)).backward()
    gc.collect()
    assert seen[0]() is None
    hooked.zero_grad()
    for model in (hooked, eager):
        model(tokens_of(32)).backward()
    assert_same_gradients(hooked, eager)
