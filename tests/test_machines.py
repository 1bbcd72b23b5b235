"""The cost model's constants and terms, against data sheets and published measurements."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from lowtide.cost.estimate import Model
from lowtide.graph.from_fx import Reader
from lowtide.graph.ir import Graph, Value
from lowtide.graph.sizes import dense_strides
from lowtide.target import gpus
from lowtide.target.devices import Target, planning_for
from lowtide.target.gpus import H100, Gpu, gpu_of
from lowtide.target.machines import machine_of

T4 = Gpu((7, 5), 40, 1024, 320e9, 4 << 20)
RTX_4090 = Gpu((8, 9), 128, 1536, 1008e9, 72 << 20)
A100 = Gpu((8, 0), 108, 2048, 2039e9, 40 << 20)


def estimate_of(function, *shapes, gpu=H100, dtype=torch.bfloat16):
    """For ATen calls, on a CPU if `gpu` is None."""
    traced = make_fx(lambda *tensors: function(*tensors), tracing_mode="fake")(
        *(torch.empty((), dtype=dtype).expand(x) for x in shapes)
    )
    values = [
        Value(f"x{at}", shape, dense_strides(shape), dtype, torch.device("cpu")) for at, shape in enumerate(shapes)
    ]
    ops, output = Reader(traced, set()).read(values)
    with planning_for(Target(gpu)):
        return Model("aten", {}).estimate(Graph(tuple(values), tuple(ops), (output,)))


def matmul_rate(gpu, rows, depth=8192, columns=16384, dtype=torch.bfloat16):
    seconds = estimate_of(torch.mm, (rows, depth), (depth, columns), gpu=gpu, dtype=dtype).seconds
    return 2 * rows * depth * columns / seconds / 1e12


@pytest.mark.parametrize(
    ("gpu", "data_sheet"),
    [
        (T4, 65),
        (RTX_4090, 165),
        (A100, 312),
        (H100, 989),
        (Gpu((8, 6), 72, 1536, 600e9, 6 << 20, name="NVIDIA A10"), 125),
        (Gpu((8, 6), 84, 1536, 696e9, 6 << 20, name="NVIDIA A40"), 150),
        (Gpu((8, 9), 58, 1536, 300e9, 48 << 20, name="NVIDIA L4"), 121),
        (Gpu((8, 9), 142, 1536, 864e9, 96 << 20, name="NVIDIA L40S"), 362),
    ],
)
def test_a_large_matmul_reaches_about_two_thirds_of_the_data_sheet(gpu, data_sheet):
    assert 0.6 < matmul_rate(gpu, 16384, dtype=torch.float16) / data_sheet < 0.75


@pytest.mark.parametrize(("gpu", "rows", "least", "most"), [(H100, 128, 0.3, 0.46), (A100, 128, 0.55, 0.72)])
def test_a_thin_matmul_is_as_slow_as_on_a_real_card(gpu, rows, least, most):
    assert least < matmul_rate(gpu, rows) / matmul_rate(gpu, 16384) < most


@pytest.mark.parametrize(("gpu", "rows"), [(H100, 1024), (A100, 256)])
def test_a_matmul_is_near_its_full_rate_from_some_rows_on(gpu, rows):
    assert matmul_rate(gpu, rows) > 0.75 * matmul_rate(gpu, 16384)


def test_a_few_tiles_leave_most_of_a_gpu_idle():
    assert matmul_rate(H100, 256, 2048, 256, torch.float32) < 0.3 * matmul_rate(H100, 4096, 2048, 4096, torch.float32)


def test_a_shallow_matmul_is_slower_on_a_cpu():
    assert matmul_rate(None, 1024, 16, 1024, torch.float32) < 0.75 * matmul_rate(None, 1024, 1024, 1024, torch.float32)


@contextmanager
def float32_precision(switch, precision):
    before, switch.fp32_precision = switch.fp32_precision, precision
    try:
        yield
    finally:
        switch.fp32_precision = before


def test_convolutions_and_matmuls_each_follow_their_own_switch_for_tf32():
    def seconds():
        images = estimate_of(F.conv2d, (64, 256, 56, 56), (256, 256, 3, 3), dtype=torch.float32)
        return images.seconds, 1 / matmul_rate(H100, 16384, dtype=torch.float32)

    convolution, matmul = seconds()
    with float32_precision(torch.backends.cudnn.conv, "ieee"):
        assert seconds() == pytest.approx((7 * convolution, matmul), rel=0.1)
    with float32_precision(torch.backends.cuda.matmul, "tf32"):
        assert seconds() == pytest.approx((convolution, matmul / 7), rel=0.1)


def test_a_draw_costs_a_cpu_far_more_than_an_exponential():
    draw, exp = (estimate_of(each, (1 << 20,), gpu=None, dtype=torch.float32) for each in (torch.rand_like, torch.exp))
    assert draw.seconds > 5 * exp.seconds


@pytest.mark.parametrize(("unknown", "known"), [((8, 7), (8, 6)), ((13, 0), (12, 0)), ((6, 1), (7, 0))])
def test_an_unknown_capability_takes_its_neighbours_rates(unknown, known):
    assert machine_of(replace(A100, capability=unknown)) == machine_of(replace(A100, capability=known))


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
    return machine_of(gpu).flops(torch.bfloat16) / 0.69e12


def test_an_amd_card_has_its_own_rates_though_its_capability_is_an_h100s(other_card, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    memory = {
        "memory_clock_rate": 1_600_000,
        "memory_bus_width": 4096,
        "L2_cache_size": 8 << 20,
        "total_memory": 64 << 30,
        "name": "AMD Instinct MI250X",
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
