"""Tiles on a GPU."""

import pytest
import torch

import lowtide
from lowtide.measure.meter import working_bytes
from tests.spatial import UNet, segmented
from tests.test_tiles import checked, tiles_of
from tools.fuzz.forcing import forcing_tiles

pytestmark = pytest.mark.brief


@pytest.mark.values
def test_eagers_results():
    with forcing_tiles(min_slowdown=1.5):
        batch = [each.cuda() for each in segmented(12, 16, batch=2)]
        assert tiles_of(checked(UNet(norm="group", upsampling="nearest", width=4).cuda(), *batch))


def test_a_volume_keeps_to_a_budget_of_half_of_eagers_peak():
    model, batch = UNet(3, "instance", width=32).cuda(), [each.cuda() for each in segmented(128, 128, 128)]
    image = 32 * 128**3 * 4

    def step():
        model(*batch).backward()
        model.zero_grad()

    assert working_bytes(step, "cuda") > 9 * image
    lowtide.apply_passes(model, budget=torch.cuda.memory_allocated() + 5 * image, executor="aten", strict=True)
    assert working_bytes(step, "cuda") <= 5 * image
    assert tiles_of(lowtide.explain(model, *batch))
