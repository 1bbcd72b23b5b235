"""The cost model's constants for each kind of GPU."""

from dataclasses import replace

import pytest
import torch

from lowtide.target.gpus import H100, Gpu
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
