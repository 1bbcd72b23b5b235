"""The cost model's constants: built-in ones, corrected by what `lowtide calibrate` has measured.

Nothing is timed during a compilation, so a program gets the same plan on every run and on every rank.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch

from lowtide.target.calibration import entry_name, measured
from lowtide.target.devices import target_of
from lowtide.target.gpus import Gpu


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Times are in seconds, and rates are for one second."""

    # Large matmuls.
    float32_flops: float
    float16_flops: float
    bfloat16_flops: float
    # torch has a switch for each of the two uses of TF32.
    tf32_flops: float = 0.0
    tf32_products: bool = False
    tf32_convolutions: bool = False
    # The shares of a matmul's rate that these reach.
    attention_share: float
    convolution_share: float
    # A matmul runs at half its rate if one of its three sizes is this small.
    thin: float
    # They take the tiles of a matmul's result in waves.
    processors: int = 1

    # Other arithmetic, on one element.
    element: float
    transcendental: float  # an exponential
    unvectorised: float = 0.0  # ATen's loop on a CPU, over booleans or across its operands' layouts
    draw: float

    # Bytes.
    bandwidth: float
    cache: int  # a kernel that moves at most this many finds them in the last level of cache
    cache_bandwidth: float
    heavy_traffic: float = 1.0  # a CPU's matmul copies its operands into tiles, so it moves them more than once
    # glibc takes a block above this size from the kernel each time, and every page of it faults.
    mapped_above: float = math.inf
    mapping_bandwidth: float = math.inf
    link: float  # to the host in each direction, or from a CPU into a file's pages
    # A kernel's time is this norm of its arithmetic and its traffic: 1 adds them, and more lets them overlap.
    overlap: float = 1.0

    # The host's time.
    launch: float  # of one ATen call
    generated_launch: float  # of one kernel within generated code
    entry: float = 30e-6  # into generated code
    scalar: float = 1.5e-6  # an op on single numbers, such as an optimizer's bias corrections
    turn: float = 8e-6  # of a loop
    slicing: float = 2.5e-6  # of one tensor in each turn

    # The device's time, before any work.
    shortest_kernel: float = 0.0
    heavy_launch: float = 0.0  # a CPU's matmul wakes its threads
    convolution_launch: float = 0.0  # its convolution also looks up a kernel, and reorders the weight
    # How far the host can run ahead. A GPU's driver queues about a thousand launches, and then makes it wait.
    longest_queue: float = 0.0

    @property
    def is_asynchronous(self) -> bool:
        return self.longest_queue > 0

    def flops(self, dtype: torch.dtype | None, *, convolves: bool = False) -> float:
        if dtype is torch.bfloat16:
            return self.bfloat16_flops
        if dtype is torch.float16:
            return self.float16_flops
        uses_tf32 = self.tf32_convolutions if convolves else self.tf32_products
        return self.tf32_flops if uses_tf32 else self.float32_flops


# Two cores with AVX2.
CPU = Machine(
    float32_flops=145e9,
    float16_flops=145e9,
    bfloat16_flops=145e9,
    attention_share=0.8,
    convolution_share=0.9,
    thin=6,
    element=1.5e-11,
    transcendental=2.5e-10,
    unvectorised=7e-10,
    draw=5e-9,  # the generator runs on one thread
    bandwidth=25e9,
    cache=6 << 20,
    cache_bandwidth=62.5e9,
    heavy_traffic=1.5,
    mapped_above=32 << 20,
    mapping_bandwidth=4e9,
    link=2e9,
    launch=5e-6,
    generated_launch=1.25e-6,
    heavy_launch=20e-6,
    convolution_launch=170e-6,
)


class _Teraflops(NamedTuple):
    """One multiprocessor's dense matmuls with float32 sums. A type without tensor cores runs at float32's rate."""

    float32: float
    tf32: float
    float16: float
    bfloat16: float


# By compute capability, from the data sheet of the card named. The clock that a card reports is not used, because it
# differs between boards of one model.
_NVIDIA_RATES = {
    (7, 0): _Teraflops(0.196, 0.196, 1.56, 0.196),  # V100
    (7, 5): _Teraflops(0.203, 0.203, 1.63, 0.203),  # T4
    (8, 0): _Teraflops(0.181, 1.44, 2.89, 2.89),  # A100
    (8, 6): _Teraflops(0.434, 0.434, 0.868, 0.868),  # RTX 3090
    (8, 9): _Teraflops(0.645, 0.645, 1.29, 1.29),  # RTX 4090
    (9, 0): _Teraflops(0.507, 3.75, 7.5, 7.5),  # H100
    (10, 0): _Teraflops(0.507, 7.43, 15.2, 15.2),  # B200
    (12, 0): _Teraflops(0.616, 0.616, 1.23, 1.23),  # RTX 5090
}
# These share a capability with a GeForce card, which sums in float32 at half their rate.
_RATES_BY_NAME = {
    "A10": _Teraflops(0.434, 0.868, 1.74, 1.74),
    "A40": _Teraflops(0.445, 0.891, 1.78, 1.78),
    "L4": _Teraflops(0.522, 1.04, 2.09, 2.09),
    "L40S": _Teraflops(0.645, 1.29, 2.55, 2.55),
}
# Other makers' rates are rough. They only keep such a card from being planned as one ten times as fast.
_PEAK_RATES = {
    "nvidia": _NVIDIA_RATES,
    "amd": {
        (9, 0): _Teraflops(0.435, 0.435, 1.74, 1.74),  # MI250X
        (9, 4): _Teraflops(0.538, 2.15, 4.3, 4.3),  # MI300X
        (9, 5): _Teraflops(0.614, 0.614, 9.8, 9.8),  # MI355X
        (10, 0): _Teraflops(0.576, 0.576, 1.15, 0.576),  # RX 6900 XT. Radeons count pairs of compute units.
        (11, 0): _Teraflops(1.28, 1.28, 2.56, 2.56),  # RX 7900 XTX
    },
    "intel": {(0, 0): _Teraflops(0.56, 0.56, 1.12, 0.56), (1, 0): _Teraflops(0.5, 0.5, 5.8, 5.8)},  # 1 has matrix units
    "apple": {(1, 0): _Teraflops(0.36, 0.36, 0.36, 0.36)},
}
# The shares of its data sheet that an H200 reaches in training.
_SHARE_OF_FLOPS, _SHARE_OF_BANDWIDTH = 0.69, 0.72
# What sixteen lanes of each generation of PCIe reach, in bytes per second.
_PCIE_3, _PCIE_4, _PCIE_5 = 12e9, 25e9, 50e9


def machine_for(device: torch.device) -> Machine:
    gpu = target_of(device).gpu
    if gpu is None:
        return _calibrated(CPU, None)
    products, convolutions = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    machine = machine_of(gpu, products.fp32_precision == "tf32", convolutions.fp32_precision == "tf32")
    return _calibrated(machine, gpu)


def built_in(gpu: Gpu | None) -> Machine:
    return CPU if gpu is None else machine_of(gpu)


@cache
def machine_of(gpu: Gpu, tf32_products: bool = False, tf32_convolutions: bool = True) -> Machine:
    """The defaults are torch's."""
    rates = _Teraflops(*(1e12 * _SHARE_OF_FLOPS * gpu.processors * rate for rate in _peak_rates(gpu)))
    bandwidth = _SHARE_OF_BANDWIDTH * gpu.bandwidth
    return Machine(
        float32_flops=rates.float32,
        float16_flops=rates.float16,
        bfloat16_flops=rates.bfloat16,
        tf32_flops=rates.tf32,
        tf32_products=tf32_products,
        tf32_convolutions=tf32_convolutions,
        attention_share=0.65,
        convolution_share=0.6,
        thin=16,
        processors=gpu.processors,
        element=1 / rates.float32,
        transcendental=10 / rates.float32,
        draw=40 / rates.float32,
        bandwidth=bandwidth,
        cache=gpu.cache // 2,
        cache_bandwidth=2.5 * bandwidth,
        link=_link(gpu),
        overlap=3,
        launch=10e-6,
        generated_launch=5e-6,
        shortest_kernel=2e-6,
        longest_queue=0.02,
    )


def _calibrated(machine: Machine, gpu: Gpu | None) -> Machine:
    constants = measured(entry_name(gpu))
    return replace(machine, **constants) if constants else machine  # type: ignore[arg-type]


def _peak_rates(gpu: Gpu) -> _Teraflops:
    """A capability that the table lacks takes the rates of the one before it."""
    for word in gpu.name.replace("-", " ").split():
        if gpu.maker == "nvidia" and word in _RATES_BY_NAME:
            return _RATES_BY_NAME[word]
    known = _PEAK_RATES[gpu.maker]
    return known[max((each for each in known if each <= gpu.capability), default=min(known))]


def _link(gpu: Gpu) -> float:
    if gpu.maker != "nvidia":
        return _PCIE_4
    if gpu.capability < (8, 0):
        return _PCIE_3
    return _PCIE_4 if gpu.capability < (9, 0) else _PCIE_5
