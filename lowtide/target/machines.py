"""The cost model's constants. It ranks plans, so only their ratios matter.

They are never measured at run time, so that a program gets the same plan on every run and on every rank.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from lowtide.target.devices import target_of
from lowtide.target.gpus import Gpu


@dataclass(frozen=True)
class Machine:
    # Of matmuls, per second.
    float32_flops: float
    float16_flops: float
    bfloat16_flops: float
    bandwidth: float  # bytes per second
    launch: float  # seconds for one ATen call
    generated_launch: float  # and for one kernel within generated code
    entry: float  # seconds to enter generated code
    element: float  # seconds for one simple op on one element
    transcendental: float
    cache: int  # a kernel that moves at most these bytes finds them in the last level of cache
    # glibc takes a block above this size from the kernel each time, and every page of it faults.
    mapped_above: float = math.inf
    mapping_bandwidth: float = math.inf
    # A CPU's matmul wakes its threads, and copies its operands into tiles.
    heavy_launch: float = 0.0
    heavy_traffic: float = 1.0
    # Its convolution also looks up a kernel, and reorders the weight.
    convolution_launch: float = 0.0
    # Bytes per second to the host: over PCIe 4, or from a CPU into a file's pages.
    link: float = 20e9

    def flops(self, dtype: torch.dtype | None) -> float:
        if dtype is torch.bfloat16:
            return self.bfloat16_flops
        return self.float16_flops if dtype is torch.float16 else self.float32_flops


CPU = Machine(
    130e9, 130e9, 130e9, 25e9, 5e-6, 1.25e-6, 30e-6, 1.5e-11, 2.5e-10, 6 << 20,
    mapped_above=32 << 20, mapping_bandwidth=4e9, heavy_launch=20e-6, heavy_traffic=1.5, link=2e9,
    convolution_launch=170e-6,
)  # fmt: skip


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


def machine_for(device: torch.device) -> Machine:
    gpu = target_of(device).gpu
    return CPU if gpu is None else machine_of(gpu, torch.backends.cuda.matmul.fp32_precision == "tf32")


@cache
def machine_of(gpu: Gpu, uses_tf32: bool) -> Machine:
    """A capability that the table lacks takes the rates of the one before it."""
    known = _PEAK_RATES[gpu.maker]
    family = max((each for each in known if each <= gpu.capability), default=min(known))
    rates = _Teraflops(*(1e12 * _SHARE_OF_FLOPS * gpu.processors * rate for rate in known[family]))
    return Machine(
        float32_flops=rates.tf32 if uses_tf32 else rates.float32,
        float16_flops=rates.float16,
        bfloat16_flops=rates.bfloat16,
        bandwidth=_SHARE_OF_BANDWIDTH * gpu.bandwidth,
        launch=10e-6,
        generated_launch=5e-6,
        entry=30e-6,
        element=1 / rates.float32,
        transcendental=10 / rates.float32,
        cache=gpu.cache // 2,
        heavy_traffic=0.3,
    )
