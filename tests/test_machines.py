"""The cost model's constants for each kind of GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lowtide.target import gpus
from lowtide.target.gpus import H100, Gpu, gpu_of
from lowtide.target.machines import machine_of

T4 = Gpu((7, 5), 40, 1024, 320e9, 4 << 20)
RTX_4090 = Gpu((8, 9), 128, 1536, 1008e9, 72 << 20)
A100 = Gpu((8, 0), 108, 2048, 2039e9, 40 << 20)


@pytest.mark.parametrize(
    ("gpu", "float32", "tf32", "float16", "bfloat16"),
    [(T4, 8.1, 8.1, 65, 8.1), (RTX_4090, 82.6, 82.6, 165, 165), (A100, 19.5, 156, 312, 312), (H100, 67, 495, 989, 989)],
)
def test_every_card_gets_the_same_share_of_its_data_sheet(gpu, float32, tf32, float16, bfloat16):
    plain, with_tf32 = machine_of(gpu, False), machine_of(gpu, True)
    rates = [plain.flops(torch.float32), with_tf32.flops(torch.float32), plain.flops(torch.float16)]
    rates += [plain.flops(torch.bfloat16)]
    assert rates == pytest.approx([0.69e12 * each for each in (float32, tf32, float16, bfloat16)], rel=0.01)


@pytest.mark.parametrize(("unknown", "known"), [((8, 7), (8, 6)), ((13, 0), (12, 0)), ((6, 1), (7, 0))])
def test_an_unknown_capability_takes_its_neighbours_rates(unknown, known):
    assert machine_of(replace(A100, capability=unknown), False) == machine_of(replace(A100, capability=known), False)


@pytest.fixture
def other_card(monkeypatch):
    """Pretends that a device's module has a card. No such card is remembered afterwards."""
    for name in ("_cuda_card", "_intel_card", "_apple_card"):
        monkeypatch.setattr(gpus, name, getattr(gpus, name).__wrapped__)

    def install(module, **properties):
        monkeypatch.setattr(module, "is_available", lambda: True)
        monkeypatch.setattr(module, "get_device_properties", lambda _: SimpleNamespace(**properties), raising=False)

    return install


def teraflops(gpu):
    return machine_of(gpu, False).flops(torch.bfloat16) / 0.69e12


def test_an_amd_card_has_its_own_rates_though_its_capability_is_an_h100s(other_card, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    memory = {
        "memory_clock_rate": 1_600_000,
        "memory_bus_width": 4096,
        "L2_cache_size": 8 << 20,
        "total_memory": 64 << 30,
    }
    other_card(torch.cuda, major=9, minor=0, multi_processor_count=110, max_threads_per_multi_processor=2048, **memory)
    gpu = gpu_of(torch.device("cuda:0"))
    assert (teraflops(gpu), gpu.bandwidth, gpu.memory) == pytest.approx((191.5, 1.64e12, 64 << 30), rel=0.01)


def test_intels_and_apples_gpus_are_planned_by_their_own_size(other_card, monkeypatch):
    other_card(torch.xpu, gpu_subslice_count=20, has_subgroup_matrix_multiply_accumulate=True, total_memory=12 << 30)
    other_card(torch.mps)
    monkeypatch.setattr(torch.backends.mps, "get_core_count", lambda: 38)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 48 << 30)
    intel, apple = gpu_of(torch.device("xpu:0")), gpu_of(torch.device("mps"))
    assert (intel.memory, apple.memory) == (12 << 30, 48 << 30)
    assert teraflops(apple) < teraflops(intel) < teraflops(H100) / 5
