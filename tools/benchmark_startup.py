#!/usr/bin/env python3
"""Seconds to the end of a small Llama's first step: with empty caches, and then in a new process."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory
from unittest import mock

from tabulate import tabulate

SYSTEMS = ("torch.compile", "lowtide")
CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")


def first_step(system: str, layers: int) -> float:
    # Imported here, in the worker, so that they see its cache folder and lowtide's import is timed.
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=8000, num_hidden_layers=layers, tie_word_embeddings=True, use_cache=False, **sizes)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model, tokens = LlamaForCausalLM(config), torch.randint(8000, (4, 128))

    def forward(tokens: torch.Tensor) -> torch.Tensor:
        return model(input_ids=tokens, labels=tokens).loss

    start = time.perf_counter()
    if system == "lowtide":
        import lowtide

        loss = lowtide.apply_passes(forward, strict=True)(tokens)
    else:
        loss = torch.compile(forward)(tokens)
    loss.backward()
    loss.item()
    return time.perf_counter() - start


def in_a_new_process(system: str, layers: int) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_step, system, layers).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    args = parser.parse_args()
    rows = []
    for system in args.systems:
        with TemporaryDirectory() as cache, mock.patch.dict(os.environ, dict.fromkeys(CACHE_VARIABLES, cache)):
            rows.append([system, *(in_a_new_process(system, args.layers) for _ in range(2))])
    print(tabulate(rows, ["", "empty caches, s", "second process, s"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
