"""How long a card would take over one launch. This knows nothing of lowtide, whose cost model is held to it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from tools.dry_gpu.launches import COPIES, GENERATED, Call


class Card(NamedTuple):
    """The rates that large kernels reach, in TFLOP/s and GB/s: about 70% of the data sheet's, and 75% for memory."""

    processors: int
    float32: float
    tf32: float
    float16: float
    bfloat16: float
    memory: float
    link: float


CARDS = {
    "t4": Card(40, 5.7, 5.7, 45, 5.7, 240, 12),
    "4090": Card(128, 58, 58, 115, 115, 756, 25),
    "a100": Card(108, 13.7, 109, 218, 218, 1530, 25),
    "h100": Card(132, 47, 346, 690, 690, 2510, 50),
    "h200": Card(132, 47, 346, 690, 690, 3600, 50),
}

# A card runs kernels, and copies in each direction, at the same time.
KERNELS, INWARD, OUTWARD = "kernels", "inward", "outward"

_START_SECONDS = 2e-6
_PAGEABLE_GB = 12  # the driver copies such memory through a buffer of its own
_ATTENTION_SHARE, _CONVOLUTION_SHARE = 0.65, 0.6
_TILE, _FEWEST_ROWS, _SHORTEST_PIECE = 128, 64, 512

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "_addmm_activation"}
_LOOKUPS = {"embedding", "index_select", "gather", "index", "nll_loss_forward"}
_SCATTERS = {"index_add_", "index_copy_", "index_put_", "_index_put_impl_", "scatter_", "scatter_add_"}
_OVERWRITES = {"copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_"}


class Work(NamedTuple):
    engine: str
    seconds: float
    linked: int = 0


def work_of(name: str, call: Call, card: Card) -> Work:
    if name in COPIES and len({each.device.type for each in (*call.read, *call.written)}) == 2:
        return _transfer(call.read[-1], call.written[0], card)
    seconds = max(_traffic(name, call) / (1e9 * card.memory), _arithmetic_seconds(name, call, card))
    return Work(KERNELS, _START_SECONDS + seconds)


def _transfer(source: Tensor, target: Tensor, card: Card) -> Work:
    at_home = target if target.is_cpu else source
    nbytes, rate = _bytes([at_home]), card.link if at_home.is_pinned() else min(card.link, _PAGEABLE_GB)
    return Work(OUTWARD if target.is_cpu else INWARD, _START_SECONDS + nbytes / (1e9 * rate), nbytes)


def _traffic(name: str, call: Call) -> int:
    written = list({id(each): each for each in call.written}.values())  # an op in place also returns its operand
    if name == GENERATED:
        # It is given whole buffers, and touches about one element of each at each index.
        counts = [count for argument, count in call.arguments.items() if argument.endswith("numel")]
        return _bytes([*call.read, *written], math.prod(counts) if counts else math.inf)
    if name in _LOOKUPS:
        return 2 * _bytes(written)
    if name in _SCATTERS:
        return 3 * _bytes(call.read[-1:])
    return _bytes([*(call.read[1:] if name in _OVERWRITES else call.read), *written])


def _bytes(tensors: Iterable[Tensor], most_elements: float = math.inf) -> int:
    def elements(tensor: Tensor) -> int:
        return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)

    return int(sum(min(elements(each), most_elements) * each.itemsize for each in tensors))


def _arithmetic_seconds(name: str, call: Call, card: Card) -> float:
    """Zero for the kernels that only their traffic limits."""
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if name.removesuffix("_") in _PRODUCTS and len(call.read) >= 2:
        left, right = call.read[-2:]
        return _flops_in_whole_waves(left, right, card) / _rate(left, card, allows_tf32)
    if name.startswith("_scaled_dot_product_"):
        query, key = call.arguments["query"], call.arguments["key"]
        products = 5 if name.endswith("backward") else 2
        keys = key.shape[-2] / 2 if call.arguments.get("is_causal") else key.shape[-2]
        return 2 * products * query.numel() * keys / (_ATTENTION_SHARE * _rate(query, card, allows_tf32))
    if name in ("convolution", "convolution_backward"):
        flops = flop_registry[call.op.overloadpacket](*call.arguments.values(), out_val=call.results)
        rate = _rate(call.arguments["weight"], card, torch.backends.cudnn.conv.fp32_precision == "tf32")
        return flops / (_CONVOLUTION_SHARE * rate)
    return 0.0


def _flops_in_whole_waves(left: Tensor, right: Tensor, card: Card) -> float:
    """Idle processors count as busy. A product with few tiles is also cut along its depth."""
    (*batch, rows, depth), columns = left.shape, right.shape[-1]
    tiles = math.prod(batch) * math.ceil(rows / _TILE) * math.ceil(columns / _TILE)
    waves = tiles * max(1, min(card.processors // tiles, depth // _SHORTEST_PIECE)) / card.processors
    flops = 2 * math.prod(batch) * max(rows, _FEWEST_ROWS) * depth * max(columns, _FEWEST_ROWS)
    return flops * math.ceil(waves) / waves


def _rate(operand: Tensor, card: Card, allows_tf32: bool) -> float:
    narrow = {torch.float16: card.float16, torch.bfloat16: card.bfloat16}
    return 1e12 * narrow.get(operand.dtype, card.tf32 if allows_tf32 else card.float32)
