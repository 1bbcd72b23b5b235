"""`offload="activations"` on a CPU, where an activation's home is a mapped file."""

import copy
from functools import partial

import pytest
import torch

import lowtide
from lowtide.policy import changed_policy
from tests.batched import WIDTH, Decoder, text
from tests.helpers import assert_same_as_eager, fired
from tests.test_parts import EXECUTORS, peak_of
from tests.training import Deep, assert_trains_like_eager
from tools.fuzz.forcing import forcing_parts

DEPTH, SAMPLES, LENGTH = 7, 8, 128
LAYER_INPUT = SAMPLES * LENGTH * WIDTH * 4
RECOMPUTING = {"budget": "min", "disable": ["parts", "shard"]}


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("depth", [3, DEPTH], ids=["unfolded", "folded"])
def test_same_as_eager(depth, executor):
    model, batch = Decoder(depth, dropout=0.1), text(SAMPLES, LENGTH)
    assert "offload" in fired(
        assert_same_as_eager(model, *batch, offload="activations", executor=executor, **RECOMPUTING)
    )


@changed_policy(smallest_stashed=64)
def test_a_copy_that_forward_makes_last():
    assert "offload" in fired(
        assert_same_as_eager(Decoder(3), *text(), offload="activations", executor="aten", **RECOMPUTING)
    )


def test_the_layers_inputs_leave_the_device():
    peaks = []
    for offload in (None, "activations"):
        model = lowtide.apply_passes(Decoder(2 * DEPTH), offload=offload, executor="aten", **RECOMPUTING)
        peaks.append(peak_of(model, *text(SAMPLES, LENGTH)))
    report = lowtide.explain(model, *text(SAMPLES, LENGTH))
    assert peaks[1] < peaks[0] - DEPTH / 2 * LAYER_INPUT
    assert peaks[1] == pytest.approx(report.peak_after - report.held, rel=0.05)


@pytest.mark.slow
def test_a_second_backward_and_other_shapes():
    eager = Decoder(3).double()
    model = lowtide.apply_passes(
        copy.deepcopy(eager), offload="activations", executor="aten", strict=True, **RECOMPUTING
    )
    for samples in (8, 6, 7):
        batch = text(samples, LENGTH)
        for each in (model, eager):
            (loss := each(*batch)).backward(retain_graph=True)
            loss.backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, eager)), rtol=1e-5, atol=1e-9)
    assert "offload" in fired(lowtide.explain(model, *batch))


@changed_policy(smallest_stashed=1024)
def test_both_kinds_together():
    options = {"offload": ["activations", "optimizer"], "executor": "aten"}
    _, report = assert_trains_like_eager(
        options=options, optimizer=torch.optim.AdamW, model=partial(Deep, 3), width=256, steps=3
    )
    details = " ".join(each.detail for each in report.rewrites if each.rule == "offload")
    assert "or state" in details
    assert "of activations" in details


def test_offloaded_state_with_the_parts_outside():
    options = {"offload": "optimizer", "executor": "aten", "budget": "min"}
    with forcing_parts(4):
        _, report = assert_trains_like_eager(
            options=options, optimizer=torch.optim.AdamW, model=partial(Deep, 2), width=256, steps=3
        )
    assert {"offload", "parts"} <= fired(report)


@changed_policy(smallest_stashed=64)
def test_gradients_that_are_awaited_while_the_last_part_is_offloaded():
    """The last part's backward moves past the cut, and its transfers out must end before that."""
    eager = Decoder(3)
    model = lowtide.apply_passes(
        copy.deepcopy(eager), offload="activations", executor="aten", budget="min", strict=True
    )
    batch = text(SAMPLES, LENGTH)
    with forcing_parts(4):
        for each in (model, eager):
            for weight in each.parameters():
                weight.register_hook(lambda gradient: None)
            each(*batch).backward()
        assert {"offload", "parts"} <= fired(lowtide.explain(model, *batch))
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, eager)))


def test_an_unknown_kind_is_an_error():
    with pytest.raises(ValueError, match=r"'buffers'.*'activations'"):
        lowtide.apply_passes(Decoder(), offload=["optimizer", "buffers"])
