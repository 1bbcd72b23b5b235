"""Lists of losses that cross a graph break, and are differentiated again and again behind it."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lowtide
from lowtide.measure.meter import working_bytes
from tests.curvature import added, gauss_newton_product, hessian_product, zeros
from tests.scenarios import assert_plays_like_eager, outcome

pytestmark = pytest.mark.filterwarnings("ignore::lowtide.LowtideWarning")

ENTRIES = 3


def batches(rows=16, classes=3, count=ENTRIES):
    return [(torch.randn(rows, 6), torch.randint(classes, (rows,))) for _ in range(count)]


def pair(model, x, y):
    return F.cross_entropy(output := model(x), y), output


def by_entry(pairs, weights, vector):
    total = zeros(weights)
    for loss, output in pairs():
        total = added(total, gauss_newton_product(loss, output, weights, vector))
    return total


def hessians_by_entry(pairs, weights, vector):
    total = zeros(weights)
    for loss, _ in pairs():
        total = added(total, hessian_product(loss, weights, vector))
    return total


def of_the_sum(pairs, weights, vector):
    gradient = grad(sum(loss for loss, _ in pairs()), weights, create_graph=True)
    return grad(gradient, weights, grad(gradient, weights, vector, retain_graph=True), retain_graph=True)


def from_listed_gradients(pairs, weights, vector):
    total = zeros(weights)
    for gradient in [grad(loss, weights, create_graph=True) for loss, _ in pairs()]:
        total = added(total, grad(gradient, weights, vector, retain_graph=True))
    return total


def third_derivative(pairs, weights, vector):
    gradient = grad(sum(loss for loss, _ in pairs()), weights, create_graph=True)
    return grad(grad(gradient, weights, vector, create_graph=True), weights, vector, retain_graph=True)


def several_vectors_at_once(pairs, weights, vector):
    gradient = grad(sum(loss for loss, _ in pairs()), weights, create_graph=True)
    vectors = [torch.stack([part, part.cos()]) for part in vector]
    return grad(gradient, weights, vectors, retain_graph=True, is_grads_batched=True)


def with_a_hooked_output(pairs, weights, vector):
    with pairs()[1][1].register_hook(torch.neg):
        return of_the_sum(pairs, weights, vector), grad(pairs()[1][0], weights, retain_graph=True)


def one_backward_each(pairs, weights, vector):
    """Eager frees each entry's graph by itself."""
    return [grad(loss, weights) for loss, _ in pairs()[::-1]], outcome(grad, pairs()[0][0], weights)


PRODUCTS = [by_entry, hessians_by_entry, of_the_sum, from_listed_gradients, with_a_hooked_output]


class Awkward(nn.Module):
    """It draws, writes to buffers and to activations, and shares a computed weight between the entries."""

    def __init__(self, classes):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 32, bias=False), nn.BatchNorm1d(32)
        self.register_buffer("shift", torch.zeros(6))
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(32, classes))

    def forward(self, x):
        self.shift.copy_(x[0])
        hidden = F.dropout(self.norm(self.first(x * self.shift.exp())), 0.3) + 0.1
        hidden[:, :2] = 1.0
        with torch.no_grad():
            scale = hidden.abs().max()
        hidden /= scale
        return self.head(checkpoint(lambda h: F.dropout(h.tanh(), 0.2), hidden, use_reentrant=False))


@pytest.mark.parametrize(
    ("classes", "is_one_graph"), [(3, True), (20, True), (20, False)], ids=["narrow", "wide", "a call each"]
)
def test_every_product_is_eagers(classes, is_one_graph):
    def scenario(prepare):
        model, data = Awkward(classes), batches(classes=classes, count=2)
        weights = list(model.parameters())
        vector = [torch.randn_like(weight) for weight in weights]
        entry = prepare(lambda x, y: pair(model, x, y))
        whole = prepare(lambda: [pair(model, x, y) for x, y in data])

        def step():
            listed = whole() if is_one_graph else [entry(x, y) for x, y in data]
            return [use(lambda: listed, weights, vector) for use in (*PRODUCTS, one_backward_each)]

        return step(), step(), list(model.buffers())  # the first step shows that the second need save nothing

    assert_plays_like_eager(scenario)


def test_an_entry_does_not_run_the_others_for_the_sake_of_running_averages():
    model, data = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 3)), batches()
    weights = list(model.parameters())
    listed = lowtide.apply_passes(lambda: [pair(model, x, y) for x, y in data], executor="aten")()

    def flops(entry):
        with FlopCounterMode(display=False) as counter:
            gauss_newton_product(*entry, weights, zeros(weights))
        return counter.get_total_flops()

    assert flops(listed[-1]) == flops(listed[0]) < 2 * flops(pair(model, *data[0]))


def test_under_autocast():
    def scenario(prepare):
        model, data = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 3)), batches()
        weights = list(model.parameters())

        def pairs():
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                return [pair(model, x, y) for x, y in data]

        listed, vector = prepare(pairs)(), [torch.ones_like(weight) for weight in weights]
        return by_entry(lambda: listed, weights, vector)

    assert_plays_like_eager(scenario)


def test_batched_tangents_and_a_third_derivative():
    def scenario(prepare):
        model, data = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 3)), batches()
        listed, weights = prepare(lambda: [pair(model, x, y) for x, y in data])(), list(model.parameters())
        vector = [torch.randn_like(weight) for weight in weights]
        return [use(listed.copy, weights, vector) for use in (several_vectors_at_once, third_derivative)]

    assert_plays_like_eager(scenario)


def test_a_draw_behind_a_gradient_and_a_sum_that_is_kept_in_place():
    def scenario(prepare):
        model, data = nn.Sequential(nn.Linear(6, 32), nn.Dropout(), nn.Tanh(), nn.Linear(32, 3)), batches()
        weights = list(model.parameters())

        def step():
            total, probes = 0, []
            for x, y in data:
                loss = F.cross_entropy(model(x), y)
                probes = [torch.randn_like(each) for each in grad(loss, weights, retain_graph=True)]
                loss /= len(data)
                total += loss
            if total > 100:
                return None
            return hessian_product(total, weights, probes)

        return prepare(step)()

    assert_plays_like_eager(scenario)


def test_a_weight_that_changes_before_a_product_is_an_error():
    def scenario(prepare):
        model, data = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 3)), batches()
        weights = list(model.parameters())
        gradient = grad(prepare(lambda: sum(pair(model, x, y)[0] for x, y in data))(), weights, create_graph=True)
        with torch.no_grad():
            model[2].weight += 1
        with pytest.raises(RuntimeError, match="inplace"):
            grad(gradient, weights, zeros(weights))

    assert_plays_like_eager(scenario)


def deep():
    return nn.Sequential(nn.Linear(6, 256), nn.Tanh(), nn.Dropout(0.1), nn.Linear(256, 16), nn.Tanh(), nn.Linear(16, 3))


def wide():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 600))


def newton_step(model, data, product, is_listed):
    """By hand, each mini-batch is finished before the next is begun."""
    weights = list(model.parameters())

    def step():
        listed = [pair(model, x, y) for x, y in data] if is_listed else None
        total, gradient = 0, zeros(weights)
        for loss, _ in listed or (pair(model, x, y) for x, y in data):
            total, gradient = total + loss.detach(), added(gradient, grad(loss, weights, retain_graph=True))
        if not total.isfinite().item():
            return None
        return product(lambda: listed or (pair(model, x, y) for x, y in data), weights, gradient)

    return step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "products"), [(wide, [by_entry, hessians_by_entry]), (deep, [by_entry, of_the_sum, from_listed_gradients])]
)
def test_a_list_takes_no_more_than_one_entry_at_a_time_by_hand(make, products):
    model, data, chosen = make(), batches(rows=512, count=4), []
    step = newton_step(model, data, torch.compiler.disable(lambda *args: chosen[0](*args)), is_listed=True)
    step = lowtide.apply_passes(step, executor="aten", strict=True)
    for product in products:
        chosen[:] = [product]
        by_hand = newton_step(model, data, by_entry if product is by_entry else hessians_by_entry, is_listed=False)
        step()
        assert working_bytes(step) <= 1.05 * working_bytes(by_hand), product.__name__
    assert "stream" in {rewrite.rule for rewrite in lowtide.explain(step).rewrites}


def test_a_list_of_logits_does_not_fill_up_when_the_loss_is_outside():
    eager, data = wide(), batches(rows=512, count=4)
    lean = lowtide.apply_passes(copy.deepcopy(eager), executor="aten", strict=True)
    vector = [torch.randn_like(weight) for weight in eager.parameters()]

    def product(model, keep):
        pairs = keep(pair(model, x, y) for x, y in data)
        return by_entry(lambda: pairs, list(model.parameters()), vector)

    torch.testing.assert_close(product(lean, list), product(eager, list))
    assert working_bytes(lambda: product(lean, list)) <= working_bytes(lambda: product(eager, iter))


def test_a_branch_on_a_boolean_item_keeps_the_graph_before_it():
    def scenario(prepare):
        layer = nn.Linear(6, 6)

        def step(x):
            loss = layer(x).square().mean()
            if not loss.detach().isfinite().item():
                return None
            return 2 * loss

        step = prepare(step)
        return step(torch.ones(6)), step(torch.ones(6) / 0)

    assert_plays_like_eager(scenario)


def test_calls_that_wait_together_save_nothing_until_training_is_plain_again():
    model, data = deep(), batches(rows=512, count=4)
    weights, entry = list(model.parameters()), lowtide.apply_passes(lambda x, y: pair(model, x, y), executor="aten")

    def held_by_a_list():
        return working_bytes(lambda: [entry(x, y) for x, y in data])

    planned = held_by_a_list()
    listed = [entry(x, y) for x, y in data]
    by_entry(lambda: listed, weights, zeros(weights))
    listed.clear()
    assert held_by_a_list() < 0.75 * planned
    sum(entry(x, y)[0] for x, y in data).backward()
    assert held_by_a_list() == planned


def test_a_byte_budget_is_told_and_the_rule_can_be_disabled(monkeypatch):
    model, data = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 3)), batches(count=2)
    weights = list(model.parameters())
    for options, words in [({"budget": "1GiB"}, "each entry of a list"), ({"disable": ["stream"]}, "create_graph")]:
        monkeypatch.setattr(lowtide.errors, "_warned", set())
        listed = lowtide.apply_passes(lambda: [pair(model, x, y) for x, y in data], executor="aten", **options)()
        with pytest.warns(lowtide.LowtideWarning, match=words):
            by_entry(listed.copy, weights, zeros(weights))


def test_a_list_keeps_nothing_once_it_is_gone():
    model = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 20))
    weights = list(model.parameters())
    pairs = lowtide.apply_passes(lambda data: [pair(model, x, y) for x, y in data], executor="aten")
    pairs(batches(count=2))
    for use in PRODUCTS:
        data = batches(count=2)
        storage = weakref.ref(data[1][0].untyped_storage())
        use(pairs(data).copy, weights, zeros(weights))
        del data
        gc.collect()
        assert storage() is None, use.__name__
