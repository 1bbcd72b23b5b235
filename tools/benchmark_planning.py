#!/usr/bin/env python3
"""Time lowtide's own passes on Llama 3 8B's layers. The model is on the meta device, so it needs no memory.

Tracing is left out: it is Dynamo's and AOTAutograd's, and `torch.compile` pays it too.
"""

from __future__ import annotations

import argparse
import time
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM, LlamaConfig

import lowtide
from lowtide.graph.ir import Graph
from lowtide.options import Options
from lowtide.search.planner import Plan, plan

GIB = 1 << 30


def llama(layers: int, whole_step: bool) -> tuple[Any, torch.Tensor]:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=128256, num_hidden_layers=layers, use_cache=False, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.zeros(8, 2048, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters())

    def forward(tokens: torch.Tensor) -> torch.Tensor:
        return model(input_ids=tokens, labels=tokens).loss

    def step(tokens: torch.Tensor) -> None:
        forward(tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step if whole_step else forward, tokens


def measure(layers: int, whole_step: bool) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []

    def plan_for_each_budget(graph: Graph, options: Options, *rest: Any) -> Plan:
        def timed(name: str, budget: Any) -> Plan:
            start = time.process_time()
            planned = plan(graph, replace(options, budget=budget), *rest)
            figures = {"planning s": time.process_time() - start, "peak GiB": planned.estimate.peak / GIB}
            rows.append({"layers": layers, "ops": len(graph.ops), "budget": name, **figures})
            return planned

        usual, lowest = timed("None", None), timed("min", "min")
        timed("halfway", (usual.estimate.peak + lowest.estimate.peak) // 2)
        timed("cannot be met", 1 << 20)
        return usual

    function, tokens = llama(layers, whole_step)
    with mock.patch("lowtide.runtime.program.plan", plan_for_each_budget):
        lowtide.explain(lowtide.apply_passes(function, strict=True), tokens)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 80])
    parser.add_argument("--whole-step", action="store_true", help="with clipping and AdamW in the graph")
    args = parser.parse_args()
    rows = [row for layers in args.layers for row in measure(layers, args.whole_step)]
    print(tabulate(rows, headers="keys", floatfmt=".1f"))


if __name__ == "__main__":
    main()
