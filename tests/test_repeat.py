"""Backwards that the compiled one cannot serve: through a returned activation, and for a second derivative."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.measure.meter import working_bytes
from tests.scenarios import assert_plays_like_eager, outcome
from tests.test_accumulate import Cube

pytestmark = pytest.mark.filterwarnings("ignore:lowtide. (create_graph|the gradient of a returned)")


def gradients(model):
    return [weight.grad for weight in model.parameters()]


def rows():
    return torch.linspace(-2, 2, 48).view(2, 4, 6).sin()


class States(nn.Module):
    """The loss reads `second`, which reads `first`, and also `first` itself. It does not read `aside`."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))

    def forward(self, x):
        first = self.layers[0](x)
        second = checkpoint(lambda h: F.dropout(self.layers[1](h), 0.3).tanh(), first, use_reentrant=False)
        aside = self.layers[2](second.detach())
        return (self.layers[3](second) * first).square().mean() + aside.detach().sum(), first, second, aside


def hooked(loss, first, second, aside):
    seen = []
    for index, each in enumerate((first, second, aside)):
        each.register_hook(lambda gradient, index=index: seen.append((index, gradient)) or -gradient.clamp(max=0.01))
    (loss + second.sum()).backward()
    return seen


def retained(loss, first, second, aside):
    first.retain_grad()
    aside.retain_grad()
    loss.backward(retain_graph=True)
    (2 * loss + aside.sum()).backward()
    return first.grad, aside.grad, outcome(loss.backward)


def asked_for(loss, first, second, aside):
    found = torch.autograd.grad(loss, [second, first, aside], retain_graph=True, allow_unused=True)
    by_edge = torch.autograd.grad(second.sum(), get_gradient_edge(first), retain_graph=True)
    loss.backward(inputs=[second], retain_graph=True)
    loss.backward()
    return found, by_edge, second.grad


def hooked_on_the_node(loss, first, second, aside):
    second.grad_fn.register_prehook(lambda tangents: tuple(3 * each for each in tangents))
    loss.backward()


def hooked_after_a_write(loss, first, second, aside):
    aside.mul_(2).register_hook(torch.sign)
    (loss + aside.sum()).backward()


def differentiated_twice(loss, first, second, aside):
    (slope,) = torch.autograd.grad(loss, second, create_graph=True)
    curvature = torch.autograd.grad(slope.square().sum(), [second, first], retain_graph=True)
    (loss + slope.square().sum()).backward()
    return curvature


USES = [hooked, retained, asked_for, hooked_on_the_node, hooked_after_a_write, differentiated_twice]


@pytest.mark.parametrize("executor", ["aten", pytest.param("inductor", marks=pytest.mark.slow)])
def test_returned_activations_are_on_the_losses_path(executor):
    def scenario(prepare):
        model, observed = prepare(States()), {}
        for use in USES:
            model.zero_grad()
            observed[use.__name__] = use(*model(rows())), gradients(model)
        loss, first = model(rows())[:2]
        first.register_hook(torch.neg)
        del first
        loss.backward()
        return observed, gradients(model)

    assert_plays_like_eager(scenario, executor=executor)


def test_activations_that_forward_hooks_keep_with_views_and_writes_among_them():
    def scenario(prepare):
        layers = nn.Linear(6, 8), nn.Flatten(), nn.Linear(32, 8), nn.ReLU(inplace=True), nn.Unflatten(1, (2, 4))
        model, kept = nn.Sequential(*layers, nn.Linear(4, 1)), {}
        for index, layer in enumerate(model):
            layer.register_forward_hook(lambda _, __, output, index=index: kept.__setitem__(index, output))
        loss = prepare(lambda x: model(x).square().sum())(rows())
        for each in kept.values():
            each.retain_grad()
        kept[1].register_hook(torch.neg)
        (loss + kept[1].sum() + kept[4].square().sum()).backward()
        return [each.grad for each in kept.values()], gradients(model)

    assert_plays_like_eager(scenario)


def retain(model, h):
    h.retain_grad()


def reverse(model, h):
    h.register_hook(lambda gradient: -gradient)


def note(model, h):
    h.register_hook(lambda gradient: model.seen.append(gradient.clone()))


def scale_by_a_later_value(model, h):
    h.register_hook(lambda gradient: gradient * model.scale)


def hook_and_remove(model, h):
    h.register_hook(lambda gradient: -gradient).remove()


@pytest.mark.parametrize("watch", [retain, reverse, note, scale_by_a_later_value, hook_and_remove])
def test_a_hook_that_is_placed_inside_the_compiled_code(watch):
    class Watching(nn.Linear):
        def forward(self, x):
            self.hidden = super().forward(x).sin()
            early = self.hidden.exp().sum()
            watch(self, self.hidden)
            return early + self.hidden.square().sum()

    def scenario(prepare):
        model = prepare(Watching(6, 6))
        model.seen, model.scale = [], 2.0
        loss = model(rows())
        model.scale = 5.0
        (loss + model.hidden.sum()).backward()
        return model.seen, model.hidden.grad if watch is retain else None, gradients(model)

    assert_plays_like_eager(scenario)


def test_a_hook_on_a_weight_that_is_placed_inside_a_whole_step():
    def scenario(prepare):
        layer = nn.Linear(6, 6)

        def step(x):
            handle = layer.weight.register_hook(lambda gradient: -gradient)
            layer(x).square().sum().backward()
            handle.remove()

        prepare(step)(rows())
        return gradients(layer)

    assert_plays_like_eager(scenario)


def test_an_input_that_the_graph_overwrites_is_on_the_path_too():
    def scenario(prepare):
        layer = nn.Linear(6, 6)
        h = layer(rows()).sin() + 0.1
        loss = prepare(lambda h: h.relu_().exp().sum())(h)
        h.retain_grad()
        (slope,) = torch.autograd.grad(loss, layer.bias, create_graph=True)
        first = h.grad.clone()
        slope.square().sum().backward()
        return first, gradients(layer)

    assert_plays_like_eager(scenario)


class Head(nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return F.cross_entropy(logits, labels), logits


def test_logits_are_computed_only_for_somebody_who_watches_them():
    x, labels = torch.randn(1024, 16), torch.randint(2000, (1024,))
    model = lowtide.apply_passes(Head(16, 2000), executor="aten", strict=True)

    def step():
        loss, _logits = model(x, labels)
        torch.autograd.grad(loss, model.parameters())

    step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert working_bytes(step) < 4 * 1024 * 2000 / 2
    loss, logits = model(x, labels)
    wanted = (logits.detach().softmax(1) - F.one_hot(labels, 2000)) / 1024
    torch.testing.assert_close(torch.autograd.grad(loss, logits)[0], wanted)


def test_views_of_lazy_logits_lead_to_a_watched_activation():
    def scenario(prepare):
        body, head, labels = nn.Linear(8, 8), nn.Linear(8, 1000), torch.randint(1000, (384,))

        def outputs(x):
            logits = head(hidden := body(x).tanh())
            return F.cross_entropy(logits.flatten(0, 1), labels), hidden, logits, logits[:, -1], logits[:, :100]

        loss, hidden, logits, last, most = prepare(outputs)(torch.randn(2, 192, 8))
        for each in (hidden, logits):
            each.retain_grad()
        (loss + last.square().mean() + most.square().mean()).backward()
        return hidden.grad * 100, logits.grad * 100, gradients(body), gradients(head)

    assert_plays_like_eager(scenario, shard_size=32)


class Exp(torch.autograd.Function):
    """It saves its output, and a part of its backward has no derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        (y,) = ctx.saved_tensors
        with torch.no_grad():
            scale = y.mean()
        return gradient * y * scale


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Nesting(Reversed):
    @staticmethod
    def backward(ctx, gradient):
        return Reversed.apply(gradient)


class Critic(nn.Module):
    def __init__(self, *functions):
        super().__init__()
        self.first, self.norm, self.functions = nn.Linear(6, 8), nn.BatchNorm1d(4), functions
        self.last = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3))

    def forward(self, x):
        h = F.dropout(self.norm(self.first(x)), 0.3).tanh()
        for function in self.functions:
            h = function.apply(h)
        return self.last(h).square()


def penalised(model, call=lambda model, x: model(x)):
    x = rows().requires_grad_()
    score, other = call(model, x), model(2 * rows())
    slopes = [torch.autograd.grad(score[..., at].sum(), x, create_graph=True)[0] for at in range(2)]
    (curvature,) = torch.autograd.grad(slopes[0].sum(), x, retain_graph=True)
    (score.mean() - other.mean() + sum(each.square().mean() for each in slopes)).backward()
    return slopes, curvature, x.grad, gradients(model), list(model.buffers())


@pytest.mark.parametrize("functions", [(), (Cube, Exp, Reversed), (Nesting,)], ids=["plain", "custom", "nested"])
def test_second_derivatives_through_a_module(functions):
    assert_plays_like_eager(lambda prepare: penalised(prepare(Critic(*functions))))


class Once(Exp):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize("whole", [False, True], ids=["module", "function"])
def test_a_function_that_is_once_differentiable_has_no_second_derivative(whole):
    def scenario(prepare):
        model, x = Critic(Once), rows().requires_grad_()

        def penalty(x):
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            (slope.square().sum() + model(x).sum()).backward()

        step = prepare(penalty) if whole else prepare(model) and penalty
        model(x).sum().backward()
        first = x.grad.clone()
        with pytest.raises(RuntimeError, match="differentiate twice"):
            step(x)
        return first

    assert_plays_like_eager(scenario, strict=False)


def test_second_derivatives_under_autocast():
    def scenario(prepare):
        model, x = prepare(nn.Sequential(nn.Linear(6, 6), nn.Tanh())), rows().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            score = model(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope, gradients(model)

    assert_plays_like_eager(scenario)


def test_second_derivatives_inside_a_checkpoint_and_with_a_hook_on_a_weight():
    def scenario(prepare):
        model = prepare(nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Tanh()))
        model[0].weight.register_hook(lambda gradient: 2 * gradient)
        return penalised(model, call=lambda model, x: checkpoint(lambda x: model(x.sin()), x, use_reentrant=False))

    assert_plays_like_eager(scenario)


@pytest.mark.parametrize("has_break", [False, True])
def test_second_derivatives_inside_a_function(has_break):
    def scenario(prepare):
        layer = nn.Linear(6, 6)

        def curvature(x):
            loss = Exp.apply(Cube.apply(layer(x))).mean()
            if has_break and loss.item() < 0:
                return None
            (slope,) = torch.autograd.grad(loss, layer.weight, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), layer.weight)

        return prepare(curvature)(rows())

    assert_plays_like_eager(scenario)


def test_a_gradient_penalty_needs_no_more_memory_than_in_eager():
    def peak(prepare):
        model = prepare(nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4))))
        x = torch.randn(1024, 64, requires_grad=True)

        def step():
            score = model(x).sum(1)
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            (score.mean() + slope.square().sum()).backward()

        step()
        return working_bytes(step)

    assert peak(lambda model: lowtide.apply_passes(model, executor="aten")) <= 1.01 * peak(lambda model: model)


def test_an_input_that_has_changed_is_an_error_and_a_repeat_is_announced(monkeypatch):
    monkeypatch.setattr(lowtide.errors, "_warned", set())
    x, shift = rows().requires_grad_(), torch.ones(6)
    score = lowtide.apply_passes(lambda x: (x + shift).sin().sum(), executor="aten")(x)
    shift.zero_()
    with pytest.warns(lowtide.LowtideWarning, match="create_graph"), pytest.raises(RuntimeError, match="inplace"):
        torch.autograd.grad(score, x, create_graph=True)


def differentiated_once(loss, first, second, aside):
    torch.autograd.grad(loss, second, create_graph=True)


@pytest.mark.parametrize("use", [lambda *_: None, asked_for, differentiated_once])
def test_a_call_keeps_nothing_once_its_results_are_gone(use):
    model = lowtide.apply_passes(States(), executor="aten")
    model(rows().requires_grad_() + 1)
    x = rows().requires_grad_() + 1
    storage = weakref.ref(x.untyped_storage())
    use(*model(x))
    del x
    gc.collect()
    assert storage() is None


@pytest.mark.filterwarnings("ignore:lowtide. graph break")
def test_an_offloaded_input_is_kept_only_on_the_host():
    class Stack(nn.Sequential):
        def forward(self, hidden):
            for layer in self:
                hidden = layer(note_storage(hidden))
            return hidden.square().mean()

    class Layer(nn.Linear):
        def forward(self, hidden):
            return hidden + super().forward(super().forward(hidden).tanh())

    @torch.compiler.disable
    def note_storage(hidden):
        storages.append(weakref.ref(hidden.untyped_storage()))
        return hidden

    def curvature(model, loss):
        (slope,) = torch.autograd.grad(loss, model[0].weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.parameters())

    storages, eager, x = [], Stack(*(Layer(64, 64) for _ in range(4))), torch.randn(4096, 64)
    lean = lowtide.apply_passes(copy.deepcopy(eager), executor="aten", offload="activations", budget="min")
    loss = lean(x)
    assert [storage() is None for storage in storages[1:]] == [True] * 3
    torch.testing.assert_close(curvature(lean, loss), curvature(eager, eager(x)))
