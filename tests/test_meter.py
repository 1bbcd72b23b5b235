import pytest
import torch

from lowtide.measure import meter
from lowtide.measure.meter import MIB, median_seconds, working_bytes

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return request.param


def block(mebibytes, device):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=device)


def test_the_peak_is_what_is_live_together_above_the_start(device):
    held = block(8, device)

    def step():
        block(3, device)
        return held[1:], block(2, device), block(2, device)

    assert working_bytes(step, device) == 4 * MIB


def test_replacing_what_the_last_step_left_costs_nothing(device):
    kept = [block(4, device)]

    def step():
        kept.clear()
        kept.append(block(4, device))

    assert working_bytes(step, device) == 0


def test_backward_is_counted(device):
    x = torch.zeros(MIB, device=device, requires_grad=True)
    assert working_bytes(lambda: torch.autograd.grad(x[:1].sum(), x), device) == pytest.approx(4 * MIB, rel=0.01)


def test_without_settling_the_step_runs_once(device):
    kept = []
    assert working_bytes(lambda: kept.append(block(1, device)), device, settle=False) == MIB
    assert len(kept) == 1


def test_time_is_the_median(monkeypatch):
    clock = [0]
    durations = iter([100, 2, 3])
    monkeypatch.setattr(meter.time, "perf_counter", lambda: clock[-1])
    assert median_seconds(lambda: clock.append(clock[-1] + next(durations)), runs=3) == 3


def test_an_unknown_device_is_named():
    with pytest.raises(ValueError, match="'meta'"):
        working_bytes(list, "meta")
