"""Changes to a program's form: loops over rows, recurrences, joined gradients and reordered products."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.policy import changed_policy
from tests.helpers import assert_same_as_eager, fired
from tools.fuzz.forcing import forcing_restructuring


class Formula(nn.Module):
    def __init__(self, formula, *shapes, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.formula = formula
        for number, shape in enumerate(shapes):
            self.register_parameter(f"weight{number}", nn.Parameter(torch.randn(shape, dtype=dtype) / 2))

    def forward(self, *batch):
        return self.formula(*batch, *self.parameters())


def rules_for(formula, *shapes, dtype=torch.float64, executor="aten"):
    with forcing_restructuring():
        return fired(assert_same_as_eager(Formula(formula, *shapes, dtype=dtype), executor=executor))


def stacked_rows(x, w):
    return torch.stack([row.log_softmax(-1)[:, 0] for row in x @ w])


def summed_rows(x, w):
    return sum(row.logsumexp(-1).mean() for row in (x @ w).unbind())


def columns_joined(x, w):
    wide = x @ w
    return torch.cat([wide[:, column].sin().sum(-1) for column in range(wide.shape[1])])


def rows_against_a_shared_weight(x, w):
    return torch.stack([(row.tanh() @ w.T).square().sum() for row in x @ w])


def rows_read_backwards(x, w):
    wide = x @ w
    return torch.stack([wide[-1 - row].cos().amax(-1) for row in range(len(wide))])


@pytest.mark.parametrize(
    "formula", [stacked_rows, summed_rows, columns_joined, rows_against_a_shared_weight, rows_read_backwards]
)
def test_a_loop_over_rows_is_rolled(formula):
    assert "roll_rows" in rules_for(formula, (4, 5, 3), (3, 11))


def rows_with_dropout(x, w):
    return torch.stack([F.dropout(row, 0.5).sum() for row in x @ w])


def rows_that_differ(x, w):
    return torch.stack([(row * (number + 2)).sin().sum() for number, row in enumerate(x @ w)])


def rows_in_a_chain(x, w):
    state = 0
    for row in x @ w:
        state = (state + row).tanh()
    return state


def rows_changed_in_place(x, w):
    wide = x @ w
    for row in range(len(wide)):
        wide[row].mul_(wide[row - 1].detach().sum())
    return wide.sum(-1)


@pytest.mark.parametrize("formula", [rows_with_dropout, rows_that_differ, rows_in_a_chain, rows_changed_in_place])
def test_rows_that_are_not_alike_keep_their_results(formula):
    assert "roll_rows" not in rules_for(formula, (4, 5, 3), (3, 11))


def test_the_gradients_of_slices_are_joined_around_a_gap():
    def formula(x):
        wide = x.sin()
        return wide[:, :2].sum() + wide[:, 2].square().sum() + wide[:, 5:7].exp().sum() + wide[:, -1].prod()

    assert "join_pieces" in rules_for(formula, (3, 9))


def test_slices_that_overlap_are_added():
    def formula(x):
        wide = x.sin()
        return wide[:, :4].sum() + wide[:, 3:6].square().sum() + wide[:, 5:].exp().sum()

    assert "join_pieces" not in rules_for(formula, (3, 9))


def scan(x, rates, mix):
    decay, drive = (x[..., None] * rates).sigmoid(), x[..., None] * (x @ mix)[:, :, None]
    state, outputs = torch.zeros_like(drive[:, 0]), []
    for step in range(x.shape[1]):
        state = decay[:, step] * state + drive[:, step]
        outputs.append(state.tanh().sum(-1))
    return torch.stack(outputs, 1)


@pytest.mark.parametrize("executor", ["aten", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_recurrence_makes_its_inputs_in_each_step(executor):
    assert "unroll_steps" in rules_for(scan, (3, 9, 4), (4, 5), (4, 5), executor=executor)


def test_a_longer_recurrence_is_searched_on_no_more_ops(monkeypatch):
    searched, explore = [], lowtide.search.beam.Search.explore

    def noting(search, bar):
        searched.append(sum(not op.is_view for op in search.traced.ops))
        return explore(search, bar)

    monkeypatch.setattr(lowtide.search.beam.Search, "explore", noting)
    for steps in (12, 24):
        model = Formula(scan, (8, steps, 64), (64, 64), (64, 64))
        assert "unroll_steps" in fired(lowtide.explain(lowtide.apply_passes(model, executor="aten", disable=["parts"])))
    assert searched[-1] < 1.25 * searched[0]


def chain(a, b, c):
    return a @ b.T @ c


def tiled_and_joined(x, y, w):
    pairs = torch.cat([x.repeat(1, len(y)).view(len(x) * len(y), -1), y.repeat(len(x), 1)], 1)
    return (pairs @ w).tanh()


def with_bias(x, y, w):
    pairs = torch.cat(torch.broadcast_tensors(x[:, None], y), -1)
    return F.linear(pairs, w.T, w[0]).tanh()


PRODUCTS = [
    (chain, [(30, 3), (31, 3), (31, 2)]),
    (tiled_and_joined, [(12, 6), (13, 6), (12, 1)]),
    (with_bias, [(12, 6), (13, 6), (12, 2)]),
]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("formula", "shapes"), PRODUCTS, ids=lambda each: getattr(each, "__name__", ""))
def test_products_are_reordered(formula, shapes, dtype):
    assert "reorder_products" in rules_for(formula, *shapes, dtype=dtype)


def test_float16_keeps_its_order():
    assert "reorder_products" not in rules_for(chain, *PRODUCTS[0][1], dtype=torch.float16)


def test_a_product_that_is_also_read_whole_is_still_made():
    def formula(a, b, c):
        wide = a @ b.T
        return wide @ c + wide.sin().sum()

    rules_for(formula, *PRODUCTS[0][1])


def test_random_einsums_give_eagers_results():
    rng, sizes, reordered = random.Random(0), dict(zip("abcdef", (2, 3, 7, 8, 9, 2), strict=True)), 0
    for _ in range(12):
        terms = ["".join(rng.sample(sorted(sizes), rng.randint(1, 3))) for _ in range(rng.randint(3, 4))]
        kept = "".join(rng.sample(sorted(set("".join(terms))), rng.randint(0, 2)))
        equation, shapes = f"{','.join(terms)}->{kept}", [[sizes[letter] for letter in term] for term in terms]
        torch.compiler.reset()
        with torch.backends.opt_einsum.flags(enabled=False):
            rules = rules_for(lambda *x, equation=equation: torch.einsum(equation, *x), *shapes)
        reordered += "reorder_products" in rules
    assert reordered >= 3


def test_reordered_products_serve_changing_sizes():
    model, eager = (Formula(lambda x, a, b: (x @ a) @ (x @ b).T @ x, (3, 3), (3, 3)) for _ in range(2))
    with forcing_restructuring():
        lowtide.apply_passes(model, executor="aten", strict=True)
        for rows in (30, 41, 2, 57):
            x = torch.randn(rows, 3, dtype=torch.float64)
            ours, expected = (torch.autograd.grad(each(x).sum(), [*each.parameters()]) for each in (model, eager))
            torch.testing.assert_close(ours, expected)
        assert "reorder_products" in fired(lowtide.explain(model, x))


@pytest.mark.parametrize(
    "settings",
    [{"padding": 1}, {"stride": 2, "padding": 1}, {"dilation": 2}, {"stride": 3}, {"groups": 2}, {"stride": (1, 2)}],
    ids=str,
)
def test_a_convolution_is_differentiated_twice(settings):
    torch.manual_seed(0)
    layer, images = nn.Conv2d(4, 6, 3, **settings).double(), torch.randn(5, 4, 15, 16, dtype=torch.float64)

    def penalty_gradient(images):
        (slope,) = torch.autograd.grad(layer(images).sin().sum(), images, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight)

    with changed_policy(free_slowdown=10):
        compiled = lowtide.apply_passes(penalty_gradient, executor="aten", strict=True)
        torch.testing.assert_close(compiled(images.requires_grad_()), penalty_gradient(images))
        assert "weight_gradient" in fired(lowtide.explain(compiled, images)) or "groups" in settings
