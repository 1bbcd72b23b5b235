#!/usr/bin/env python3
"""The peak of a 3D U-Net's forward and backward on one scan, in bfloat16. It needs a GPU or the stand-in."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lowtide
from lowtide.measure.meter import MIB, median_seconds, working_bytes
from tools.dry_gpu import clock, state

CLASSES = 14


def block(given: int, made: int, stride: int = 1) -> nn.Module:
    convolutions = nn.Conv3d(given, made, 3, stride, 1, bias=False), nn.Conv3d(made, made, 3, 1, 1, bias=False)
    return nn.Sequential(
        *(x for each in convolutions for x in (each, nn.InstanceNorm3d(made, affine=True), nn.LeakyReLU()))
    )


class UNet(nn.Module):
    """nnU-Net's layout."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 320)) -> None:
        super().__init__()
        self.down = nn.ModuleList([block(1, widths[0]), *(block(a, b, 2) for a, b in pairwise(widths))])
        self.grow = nn.ModuleList(nn.ConvTranspose3d(a, b, 2, 2) for a, b in pairwise(widths[::-1]))
        self.up = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], CLASSES, 1)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        skips = [x := each(x) for each in self.down][:-1]
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), skips.pop()], 1))
        return F.cross_entropy(self.head(x), labels)


def measure(system: str, side: int) -> str:
    with torch.device("cuda"):
        model, batch = UNet(), (torch.zeros(1, 1, side, side, side), torch.zeros(1, side, side, side).long())
    if system == "checkpointing":
        for each in (*model.down, *model.up):
            each.forward = partial(checkpoint, each.forward, use_reentrant=False)
    elif system != "eager":
        lowtide.apply_passes(model, budget=None if system == "default" else system, quiet=True, strict=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(*batch)
        loss.backward()
        model.zero_grad()

    peak = working_bytes(step, "cuda") / MIB
    seconds = clock.estimate(step, launch_seconds=10e-6).seconds if state.is_active() else median_seconds(step, "cuda")
    return f"{system}: {peak:,.0f} MiB above the weights and the scan, {seconds:.3f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*", default=["eager", "checkpointing", "min"], help="also default, or a size")
    parser.add_argument("--side", type=int, default=192)
    args = parser.parse_args()
    for system in args.systems:
        print(measure(system, args.side), flush=True)


if __name__ == "__main__":
    main()
