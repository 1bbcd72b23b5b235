"""One budget for a whole step, however many graphs and calls it has, and whatever else is held."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide import errors
from lowtide.hosting import host_memory
from lowtide.measure.meter import MIB, working_bytes
from lowtide.runtime.shares import Demand, Need, common_share
from tests.helpers import fired

ATEN = {"executor": "aten", "strict": True}
ROWS, WIDTH = 2048, 32


@pytest.fixture(autouse=True)
def no_warning_is_spent(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())


def stack(depth=3):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH)) for _ in range(depth))
    )


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = stack(), stack()

    def forward(self, x):
        hidden = self.first(x)
        torch._dynamo.graph_break()
        return self.second(hidden).square().mean()


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack()

    def forward(self, x):
        return self.layers(x).square().mean()


CALLS = {
    "a graph break": (Broken, lambda model, x: model(x)),
    "two towers": (stack, lambda model, x: F.mse_loss(model(x), model(-x))),
    "three losses": (Scorer, lambda model, x: model(x) + model(-x) + model(2 * x)),
}


def step_of(model, loss, x):
    def step():
        model.zero_grad()
        loss(model, x).backward()

    return step


def peak(model, step, *others):
    """With the weights and `others`."""
    return sum(tensor.nbytes for tensor in (*model.parameters(), *others)) + working_bytes(
        lambda: (step(), model.zero_grad())
    )


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "two towers")) for x in CALLS])
def test_it_holds_over_all_the_graphs(name):
    (build, loss), x = CALLS[name], torch.randn(ROWS, WIDTH)
    model = copy.deepcopy(eager := build())
    budget = int(0.55 * peak(eager, step_of(eager, loss, x), x))
    step = step_of(lowtide.apply_passes(model, budget=budget, **ATEN), loss, x)
    with warnings.catch_warnings():  # the first of several losses cannot know that others follow
        warnings.filterwarnings("ignore" if name == "three losses" else "error", category=lowtide.LowtideWarning)
        step()
    with warnings.catch_warnings():
        warnings.simplefilter("error", lowtide.LowtideWarning)
        assert peak(model, step, x) <= budget
        step()
    assert lowtide.explain(model).meets_budget
    step_of(eager, loss, x)()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, eager)))


def test_a_cautious_first_step_is_followed_by_fast_ones():
    model, x = Broken(), torch.randn(ROWS, WIDTH)
    ample = int(1.3 * peak(model, step_of(model, CALLS["a graph break"][1], x), x))
    lowtide.apply_passes(model, budget=ample, **ATEN)(x).backward()
    assert lowtide.explain(model).slowdown > 1.05
    model.zero_grad()
    model(x).backward()
    assert lowtide.explain(model).slowdown < 1.02


def test_explain_reports_the_settled_step():
    report = lowtide.explain(lowtide.apply_passes(Broken(), budget="20MiB", **ATEN), torch.randn(ROWS, WIDTH))
    assert (report.meets_budget, report.slowdown < 1.02) == (True, True)


class Wide(nn.Module):
    """Its weights take 2 MiB, and its logits 16."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(128, 4096, bias=False)

    def forward(self, x):
        return self.head(x).logsumexp(-1).mean()


def trained(budget, steps=2):
    model, x = lowtide.apply_passes(Wide(), budget=budget, **ATEN), torch.randn(1024, 128)
    optimizer, peaks = torch.optim.Adam(model.parameters()), []
    for _ in range(steps):
        model(x).backward()
        peaks.append(lowtide.explain(model).plans[0].estimate.peak)
        optimizer.step()
        optimizer.zero_grad()
    state = [each for entries in optimizer.state.values() for each in entries.values()]
    return peaks, peak(model, lambda: model(x).backward(), x, *state)


def test_the_optimizers_state_counts_before_it_exists():
    (first, second), measured = trained(10 * MIB)
    assert first == second <= 6 * MIB
    assert measured <= 10 * MIB


def test_what_cannot_be_made_room_for_is_a_warning():
    with pytest.warns(lowtide.LowtideWarning, match=r"over its budget of 8\.0 MiB.*optimizer state"):
        trained(8 * MIB)


@pytest.mark.parametrize("loaded", ["before", "after"])
def test_state_from_a_checkpoint_counts_in_the_first_step(loaded):
    model, x = Wide(), torch.randn(1024, 128)
    optimizer = torch.optim.Adam(model.parameters())
    state = {"step": torch.ones(()), "exp_avg": torch.zeros(4096, 128), "exp_avg_sq": torch.ones(4096, 128)}
    saved = optimizer.state_dict() | {"state": {0: state}}
    lowtide.remove_patches()
    if loaded == "before":
        optimizer.load_state_dict(saved)
    lowtide.apply_passes(model, budget=10 * MIB, **ATEN)
    if loaded == "after":
        (optimizer := torch.optim.Adam(model.parameters())).load_state_dict(saved)
    model(x).backward()
    assert lowtide.explain(model).plans[0].estimate.peak <= 6 * MIB


@pytest.mark.parametrize(("budget", "is_compiled"), [(11 * MIB, True), (16 * MIB, False)])
def test_it_holds_during_an_update_outside(budget, is_compiled):
    eager, x = Wide(), torch.randn(256, 128)
    model = lowtide.apply_passes(copy.deepcopy(eager), budget=budget, **ATEN)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model, eager)]

    def step(model=model, optimizer=optimizers[0]):
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(2):
        step(), step(eager, optimizers[1])
    torch.testing.assert_close(model.head.weight, eager.head.weight)
    assert ("step" in vars(optimizers[0])) == is_compiled
    assert peak(model, step, x, *optimizers[0].state[model.head.weight].values()) <= budget


def test_what_eager_code_has_saved_counts():
    outside, x = nn.Sequential(*(nn.Tanh() for _ in range(16))), torch.randn(1024, 128, requires_grad=True)
    model = lowtide.apply_passes(Wide(), budget=16 * MIB, **ATEN)

    def step():
        model(outside(x)).backward()  # the layers outside save 8 MiB
        x.grad = None

    step()
    assert peak(model, step, x) <= 1.01 * 16 * MIB


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def forward(self, x):
        return self.lstm(x)[0]


@pytest.mark.parametrize("how", ["apply_passes", "backend"])
def test_a_call_between_graphs_is_a_warning(how):
    model, options = Recurrent(), {"budget": "1GiB", **ATEN}
    if how == "backend":
        model = torch.compile(model, backend="lowtide", options=options)
    else:
        lowtide.apply_passes(model, **options)
    with pytest.warns(lowtide.LowtideWarning, match=r"may not hold.*test_step_budget\.py:\d+ .*LSTM runs eagerly"):
        model(torch.randn(3, 4))


@pytest.mark.filterwarnings("error::lowtide.LowtideWarning")
def test_reading_a_value_is_no_reason_for_one():
    def loss(x):
        print(x.sum().item())
        return x.sin() if x.sum() > 0 else x.cos()

    lowtide.apply_passes(loss, budget="1GiB", **ATEN)(torch.ones(3))


class Configured(Wide):
    def forward(self, x, settings):
        return super().forward(x) * settings.weight


@torch.no_grad()
def test_only_a_small_call_with_an_object_is_taken_for_generation():
    model, settings = lowtide.apply_passes(Configured(), budget=8 * MIB, **ATEN), SimpleNamespace(weight=2.0)
    x = torch.randn(1024, 128)
    assert not lowtide.explain(model, x[:1], settings).plans
    model(x, settings)
    assert peak(model, lambda: model(x, settings), x) <= 8 * MIB


def test_existing_gradients_are_not_counted_twice():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    step = lowtide.apply_passes(lambda x: model(x).sum(), budget=10 * MIB, **ATEN)
    with warnings.catch_warnings():
        warnings.simplefilter("error", lowtide.LowtideWarning)
        assert 8 * MIB + working_bytes(lambda: step(torch.randn(8, 512)).backward()) <= 10 * MIB


def test_a_checkpoint_repeats_the_plan_that_its_forward_had():
    model, x = lowtide.apply_passes(copy.deepcopy(eager := stack()), budget="9MiB", **ATEN), torch.randn(ROWS, WIDTH)
    for _ in range(3):
        for each in (model, eager):
            sum(checkpoint(each, x * scale, use_reentrant=False).square().mean() for scale in (1, 2)).backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, eager)))


@pytest.mark.parametrize(("free", "is_rewritten"), [(1 << 30, False), (12 * MIB, True)])
def test_auto_is_the_fastest_plan_in_the_free_memory(free, is_rewritten, monkeypatch):
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=free, total=free))
    model, x = lowtide.apply_passes(Wide(), budget="auto", **ATEN), torch.randn(1024, 128)
    assert working_bytes(lambda: (model(x).backward(), model.zero_grad())) < free
    assert ("shard" in fired(lowtide.explain(model))) == is_rewritten


def test_auto_without_data_is_the_cards_memory():
    with torch.device("meta"):
        model, x = Wide(), torch.empty(1 << 23, 128)
    report = lowtide.explain(lowtide.apply_passes(model, budget="auto", **ATEN), x)
    assert report.peak_after <= report.budget < report.peak_before


def test_a_share_leaves_room_for_the_leanest_plan_of_a_later_graph():
    first = Demand(Need(100, 90), None, gap=0, later=0)
    second = Demand(Need(100, 90), Need(60, 5), gap=10, later=0)
    assert common_share([first, second], 200) == 1
    assert common_share([first, second], 100) == pytest.approx(0.3, abs=0.001)
    assert common_share([first, second], 60) == 0
