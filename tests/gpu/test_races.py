"""The race checker finds planted races, and none once the missing wait is there."""

import pytest
import torch

import lowtide
from tools.dry_gpu.races import Races

pytestmark = pytest.mark.brief


def read_too_early(side, x, pinned, waits):
    with torch.cuda.stream(side):
        x.copy_(pinned, non_blocking=True)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    x.sum()


def written_too_early(side, x, pinned, waits):
    with torch.cuda.stream(side):
        pinned.copy_(x, non_blocking=True)
    if waits:
        side.record_event().wait()
    x[-1].add_(1)


def freed_too_early(side, x, pinned, waits):
    doubled = x * 2
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        pinned.copy_(doubled, non_blocking=True)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    del doubled
    x * 3


def read_by_the_host(side, x, pinned, waits):
    pinned.copy_(x, non_blocking=not waits)
    pinned.sum()


def written_by_the_host(side, x, pinned, waits):
    x.copy_(pinned, non_blocking=True)
    if waits:
        torch.cuda.current_stream().record_event().synchronize()
    pinned.zero_()


def races_in(work, *args):
    side, x, pinned = torch.cuda.Stream(), torch.zeros(64, 64, device="cuda"), torch.zeros(64, 64, pin_memory=True)
    with Races() as races:
        work(side, x, pinned, *args)
    return races.found


@pytest.mark.parametrize(
    "work", [read_too_early, written_too_early, freed_too_early, read_by_the_host, written_by_the_host]
)
def test_a_planted_race(work):
    assert len(races_in(work, False)) == 1
    assert not races_in(work, True)


def test_a_race_with_a_generated_kernel():
    compiled = lowtide.apply_passes(lambda x: (x * 2).sin(), strict=True)

    def work(side, x, pinned, waits):
        y = compiled(x)
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            pinned.copy_(y, non_blocking=True)

    assert not races_in(work, True)
    [race] = races_in(work, False)
    assert "races with a generated kernel" in race
