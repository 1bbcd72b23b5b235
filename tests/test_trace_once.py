"""Equal layers are traced once, in Dynamo and for backward, and only where that gives what a whole trace gives."""

import copy
import logging
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.capture import backend
from lowtide.capture.patches.layers import calls
from tests.helpers import assert_same_as_eager

DEPTH, WIDTH = 6, 8
OPTIONS = {"executor": "aten", "strict": True}


class Settings:
    shift = 0.5


SETTINGS = Settings()


class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.scale, self.settings = number, 0.5, SETTINGS
        self.up, self.down, self.act = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH), nn.GELU()

    def forward(self, x, extra):
        return x + self.scale * self.down(self.act(self.up(x)) + self.settings.shift)


class Stack(nn.Module):
    def __init__(self, kind=Layer):
        super().__init__()
        self.first, self.layers = nn.Linear(WIDTH, WIDTH), nn.ModuleList(map(kind, range(DEPTH)))

    def extra(self, x):
        return None

    def call(self, layer, x, extra):
        return layer(x, extra)

    def forward(self, x):
        x = self.first(x) + SETTINGS.shift
        extra = self.extra(x)
        for layer in self.layers:
            x = self.call(layer, x, extra)
        return x.square().mean()


def stack(forward=Layer.forward, **methods):
    return type("Varied", (Stack,), methods)(type("Varied", (Layer,), {"forward": forward}))


def changed(change):
    change(model := Stack())
    return model


@pytest.fixture
def counts(monkeypatch):
    """How many layers Dynamo copied, and how many shared a trace of backward."""
    found, copy_nodes = Counter(), calls.copy_nodes
    monkeypatch.setattr(calls, "copy_nodes", lambda *args: found.update(["copied"]) or copy_nodes(*args))
    trace = backend.traced_by_layers

    @contextmanager
    def counted(*args, **kwargs):
        with trace(*args, **kwargs) as outline:
            found["shared"] += len(outline.boxes)
            yield outline

    monkeypatch.setattr(backend, "traced_by_layers", counted)
    monkeypatch.setattr(
        logging.getLogger("lowtide.capture"), "info", lambda *_, exc_info=False: found.update(["failed"] * exc_info)
    )
    return found


def under_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return Stack.forward(self, x)


def first_without_gradients(self, layer, x, extra):
    with torch.set_grad_enabled(layer is not self.layers[0]):
        return layer(x, extra)


def appending(self, x, extra):
    extra.append(x)
    return Layer.forward(self, x, None) + extra[0] / len(extra)


def drawing(self, x, extra):
    return F.dropout(Layer.forward(self, x, None), 0.3)


def with_a_tuple(self, x, extra):
    return Layer.forward(self, x, None), extra, None


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def reading_layer(number):
    model = stack(lambda self, x, extra: Layer.forward(self, x, None) * self.all[number].down.bias)
    shared = [*model.layers]
    for layer in shared:
        layer.all = shared
    return model


def own_settings(model):
    model.layers[4].settings = Settings()
    model.layers[4].settings.shift = 3.0


def tied(model):
    for layer in model.layers[:3]:
        layer.down.bias = model.first.bias


# For each: the model, how many layers Dynamo copies, and how many share a trace of backward.
CASES = {
    "plain": (Stack, 4, 6),
    "another_number": (lambda: changed(lambda model: setattr(model.layers[4], "scale", 0.25)), 3, 5),
    "another_type": (lambda: changed(lambda model: setattr(model.layers[4], "act", nn.Tanh())), 3, 5),
    "another_option": (lambda: changed(lambda model: setattr(model.layers[4].act, "approximate", "tanh")), 3, 5),
    "another_object": (lambda: changed(own_settings), 3, 5),
    "one_frozen": (lambda: changed(lambda model: model.layers[3].up.requires_grad_(False)), 3, 5),
    "one_without_bias": (lambda: changed(lambda model: setattr(model.layers[3].up, "bias", None)), 3, 5),
    "one_hooked": (lambda: changed(lambda m: m.layers[4].up.register_forward_hook(lambda *x: 2 * x[2])), 3, 5),
    "some_tied": (lambda: changed(tied), 2, 6),
    "by_its_number": (lambda: stack(lambda self, x, _: Layer.forward(self, x, None) / (1 + self.number)), 0, 0),
    "reading_the_first": (lambda: reading_layer(0), 3, 5),
    "reading_the_second": (lambda: reading_layer(1), 2, 5),
    "appending": (lambda: stack(appending, extra=lambda self, x: []), 0, 0),
    "shared_input": (lambda: stack(lambda s, x, e: Layer.forward(s, x, e) * e, extra=lambda s, x: x.tanh()), 4, 6),
    "drawing": (lambda: stack(drawing), 4, 6),
    "tuples": (lambda: stack(with_a_tuple, extra=lambda s, x: x + 1, call=lambda s, f, x, e: sum(f(x, e)[:2])), 4, 6),
    "in_place": (lambda: stack(lambda self, x, _: x.add_(self.down(self.up(2 * x)))), 4, 0),
    "changed_after": (lambda: stack(call=lambda self, layer, x, extra: layer(x, extra).mul_(0.5)), 4, 0),
    "function": (lambda: stack(lambda self, x, _: Doubled.apply(Layer.forward(self, x, None))), 4, 6),
    "checkpoint_inside": (lambda: stack(lambda s, x, e: checkpoint(drawing, s, x, e, use_reentrant=False)), 4, 6),
    "checkpoint_around": (lambda: stack(call=lambda s, f, x, e: checkpoint(f, x, e, use_reentrant=False)), 0, 6),
    "autocast": (lambda: type("Varied", (Stack,), {"forward": under_autocast})(), 4, 6),
    "first_without_gradients": (lambda: stack(call=first_without_gradients), 2, 4),
}


@pytest.mark.parametrize("case", CASES)
def test_results_are_eagers(case, counts):
    build, copied, shared = CASES[case]
    model = build()
    expected = copy.deepcopy(model)
    x = torch.randn(4, WIDTH)
    for each in (expected, lowtide.apply_passes(model, **OPTIONS)):
        torch.manual_seed(1)
        each(x).backward()
    rtol, atol = (0.05, 0.01) if case == "autocast" else (1e-4, 1e-5)
    torch.testing.assert_close(*([x.grad for x in m.parameters()] for m in (model, expected)), rtol=rtol, atol=atol)
    assert (counts["copied"], counts["shared"], counts["failed"]) == (copied, shared, 0)


@pytest.mark.parametrize("case", ["plain", "checkpoint_inside", "drawing", "autocast"])
def test_the_graph_is_that_of_a_whole_trace(case):
    def ops(**options):
        model = lowtide.apply_passes(CASES[case][0](), **OPTIONS, **options)
        (plan,) = lowtide.explain(model, torch.randn(4, WIDTH)).plans
        calls = (op for op in plan.written_out.unrewritten.ops if op.values and not op.is_view)
        # A sum of gradients may be put down to either of its terms.
        return Counter((op.name, op.result.shape, op.result.dtype, op.name == "add" or op.origin) for op in calls)

    assert ops() == ops(disable=["trace_once"])


LATER_CHANGES = {
    "number": lambda layer: setattr(layer, "scale", 2.0),
    "submodule": lambda layer: setattr(layer, "act", nn.Tanh()),
    "hook": lambda layer: layer.up.register_forward_hook(lambda module, inputs, output: 2 * output),
    "forward": lambda layer: setattr(layer.act, "forward", torch.sin),
    "weight": lambda layer: setattr(layer.up, "weight", nn.Parameter(torch.ones(2 * WIDTH, WIDTH))),
}


@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_copied_layer_is_guarded(change):
    model, x = Stack(), torch.randn(4, WIDTH)
    expected = copy.deepcopy(model)
    lowtide.apply_passes(model, **OPTIONS)(x)
    for each in (model, expected):
        LATER_CHANGES[change](each.layers[-1])
    torch.testing.assert_close(model(x), expected(x))


def test_sizes_may_change(counts):
    model = stack(lambda self, x, _: Layer.forward(self, x.flatten(0, 1), None).view(x.shape) / x.size(1))
    expected = copy.deepcopy(model)
    lowtide.apply_passes(model, **OPTIONS)
    for length in (3, 5, 7):
        x = torch.randn(2, length, WIDTH)
        torch.testing.assert_close(*(torch.autograd.grad(m(x), [*m.parameters()]) for m in (model, expected)))
    assert (counts["copied"], counts["shared"]) == (2 * 4, 2 * 6)


def test_hand_written_attention_is_fused_in_every_layer():
    def attending(self, x, _):
        q, k, v = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in (*self.up(x).chunk(2, -1), x.sin()))
        return x + (q @ k.transpose(-2, -1)).div(2.0).softmax(-1).matmul(v).transpose(1, 2).flatten(2)

    report = assert_same_as_eager(stack(attending), torch.randn(2, 16, WIDTH))
    names = Counter(op.name for op in report.plans[0].written_out.unrewritten.ops)
    assert names["_scaled_dot_product_flash_attention_for_cpu_backward"] == DEPTH
