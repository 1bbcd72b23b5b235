"""Graphs and steps on several devices, or on devices that the tests' machine lacks."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from lowtide.cost.estimate import Model
from lowtide.execute.failures import restoring_generators_on_failure
from lowtide.graph.ir import Graph, Value, call
from lowtide.measure.state import SavedState
from lowtide.runtime.ledger import Ledger
from lowtide.target import devices
from lowtide.target.gpus import H100

aten = torch.ops.aten
MIB = 1 << 20


@pytest.fixture(autouse=True)
def any_number_of_cards(monkeypatch):
    monkeypatch.setattr(devices, "_accelerator", lambda _: devices.Target(H100))


def tensor(mib, device):
    return Value("x", (mib * MIB // 4,), (1,), torch.float32, torch.device(device))


def doubling(*inputs):
    ops = [call(aten.mul.Tensor, value, 2, result=value.like()) for value in inputs]
    return Graph(inputs, tuple(ops), tuple(op.result for op in ops))


@pytest.mark.parametrize(
    ("inputs", "held", "peak"),
    [
        ([(3, "cuda:0"), (5, "cuda:1")], 5, 10),
        ([(3, "cuda:0"), (5, "cuda:0")], 8, 16),
        ([(3, "cuda:0"), (5, "cpu")], 3, 6),
        ([(3, "cpu"), (5, "cpu")], 8, 16),
    ],
    ids=["two cards", "one card", "a card and the host", "the host"],
)
def test_the_peak_is_the_fullest_devices(inputs, held, peak):
    estimate = Model("aten", {}).estimate(doubling(*(tensor(*each) for each in inputs)))
    assert (estimate.held, estimate.peak) == (held * MIB, peak * MIB)


def test_the_fullest_card_need_not_hold_the_most_inputs():
    small, large = tensor(1, "cuda:0"), tensor(4, "cuda:1")
    wide = call(aten.repeat.default, small, [8], result=tensor(8, "cuda:0"))
    assert Model("aten", {}).estimate(Graph((small, large), (wide,), (wide.result,))).peak == 9 * MIB


def test_a_budget_goes_by_the_most_crowded_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda card: (9 * MIB, 7 * MIB)[card.index])
    with FakeTensorMode():
        inputs = [torch.empty(mib * MIB // 4, device=f"cuda:{index}") for index, mib in enumerate((8, 2))]
    assert Ledger(None)._beside_inputs(inputs[0].device, inputs, has_data=True) == 5 * MIB


def test_no_room_is_kept_on_a_card_for_gradients_that_stay_on_the_host():
    shard = torch.nn.Parameter(torch.empty(MIB // 4))
    sharded = SimpleNamespace(shards=lambda: [shard], buffer_bytes=0)
    assert [Ledger(None)._reserve_for(sharded, torch.device(kind)) for kind in ("cpu", "cuda:0")] == [MIB, 0]


def test_a_saved_state_restores_any_accelerators_generator(monkeypatch):
    states = {0: "before"}
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("mps"))
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "get_rng_state", states.get)
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, index: states.update({index: state}))
    saved = SavedState({})
    states[0] = "after"
    saved.restore()
    assert states == {0: "before"}


def test_a_failed_graph_restores_an_apple_gpus_generator(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    before = generator.get_state()

    def draw_and_fail():
        torch.rand(3, generator=generator)
        raise IndexError

    with pytest.raises(IndexError), restoring_generators_on_failure([torch.device("mps")]):
        draw_and_fail()
    assert torch.equal(generator.get_state(), before)
