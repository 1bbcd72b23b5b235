#!/usr/bin/env python3
"""Predict one rank's peak for a Llama under FSDP2: `python -m tools.dry_gpu tools/predict_ranks.py 8B 8`.

The rank runs on the stand-in GPU, in torch's fake process group, whose collectives move nothing. The stand-in lets a
rank allocate more than a real card has.
"""

from __future__ import annotations

import argparse
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM, masking_utils

import lowtide
from golden.llamas import ShardedLoss

GIB = 1 << 30
# Llama 3's width, MLP width, layers and query heads.
SIZES = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
VOCABULARY, KEY_HEADS = 128256, 8


def checkpointed(model: Any) -> None:
    model.gradient_checkpointing_enable({"use_reentrant": False})


def with_sharded_head(model: Any) -> None:
    def forward(tokens: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = model.model(tokens).last_hidden_state.flatten(0, 1)
        return {"loss": ShardedLoss.apply(hidden, model.lm_head.weight, labels.roll(-1, 1).flatten())}

    checkpointed(model)
    model.forward = forward


SYSTEMS: dict[str, Callable[..., object]] = {
    "checkpointing": checkpointed,
    "sharded-head": with_sharded_head,
    "lowtide": partial(lowtide.apply_passes, strict=True, quiet=True),
    "min": partial(lowtide.apply_passes, budget="min", strict=True, quiet=True),
    "offload": partial(lowtide.apply_passes, budget="min", offload="activations", strict=True, quiet=True),
}


def sharded(size: str, system: str) -> Any:
    width, inner, layers, heads = SIZES[size]
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": VOCABULARY}
    config = LlamaConfig(num_attention_heads=heads, num_key_value_heads=KEY_HEADS, use_cache=False, **sizes)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).train()
    SYSTEMS[system](model)
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model.to_empty(device="cuda")


def peaks(model: Any, tokens: torch.Tensor) -> tuple[float, float]:
    """The GiB between steps, and the most during one. The second step has the optimizer's state."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(2):
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        model(tokens, labels=tokens)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return held / GIB, torch.cuda.max_memory_allocated() / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("ranks", type=int)
    parser.add_argument("--sequences", type=int, default=2, help="on each rank")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    args = parser.parse_args()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=args.ranks)
    tokens = torch.zeros(args.sequences, args.length, dtype=torch.int64, device="cuda")
    # The stand-in computes no values, so transformers could not read that the sequences are not packed.
    masking_utils.find_packed_sequence_indices = lambda _: None
    for system in args.systems:
        held, peak = peaks(sharded(args.size, system), tokens)
        print(f"{args.size} on {args.ranks}, {system}: {peak:.1f} GiB, of which {held:.1f} are weights and state")
        torch.compiler.reset()
        while gc.collect():  # One pass may only run the finalizers that let go of the model.
            pass


if __name__ == "__main__":
    main()
