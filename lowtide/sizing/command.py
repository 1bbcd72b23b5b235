"""`lowtide fit`, for a causal language model of transformers. Only its configuration is read."""

from __future__ import annotations

import argparse
import json
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from lowtide.sizing.fit import OPTIMIZERS, fit
from lowtide.target.gpus import CARDS

# The weights' type, and autocast's.
_DTYPES = {
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "float16": (torch.float16, torch.float16),
    "float32": (torch.float32, None),
    "mixed": (torch.float32, torch.bfloat16),
}


def add_fit(commands: Any) -> None:
    summary = "say whether training a language model fits a card, and at what batch size; no GPU or weights are needed"
    command = commands.add_parser("fit", help=summary, description=summary)
    add = command.add_argument
    add("model", help="a transformers causal model, by name or folder")
    add("--batch", type=_count, default=1, help="sequences in a batch (default: %(default)s)")
    add("--length", type=_count, default=2048, help="tokens in a sequence (default: %(default)s)")
    add("--card", type=str.lower, choices=list(CARDS), default="h100", help="(default: %(default)s)")
    add(
        "--lora", type=_count, nargs="?", const=16, metavar="RANK", help="train adapters on all linear layers (rank 16)"
    )
    add("--dtype", choices=list(_DTYPES), default="bfloat16", help="mixed is float32 weights under bfloat16 autocast")
    add("--optimizer", choices=list(OPTIMIZERS), default="adamw", help="(default: %(default)s)")
    add("--accumulation", type=_count, default=1, help="batches in a step (default: %(default)s)")
    add("--json", action="store_true", help="print the answer as JSON")
    command.set_defaults(run=partial(_run, command))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _run(command: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    for package in ("transformers", *(["peft"] if args.lora else [])):
        if not find_spec(package):
            command.error(f"this needs {package}: pip install {package}")
    if args.length < 2:
        command.error("--length must be at least 2: one token to read, and one to predict")
    dtype, autocast = _DTYPES[args.dtype]
    try:
        model = _without_weights(args.model, dtype, args.lora)
    except (OSError, ValueError) as error:
        command.error(f"cannot read {args.model!r} as a causal language model: {str(error).splitlines()[0]}")
    tokens = torch.zeros(args.batch, args.length, dtype=torch.long, device="meta")
    settings = {"card": args.card, "optimizer": args.optimizer, "accumulation": args.accumulation, "autocast": autocast}
    answer = fit(model, (), {"input_ids": tokens, "labels": tokens.clone()}, **settings)
    print(json.dumps(answer.to_dict(), indent=2) if args.json else answer)
    return 0


def _without_weights(name: str, dtype: torch.dtype, rank: int | None) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(name, use_cache=False, trust_remote_code=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        if rank is None:
            return model
        from peft import LoraConfig, get_peft_model

        return get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM"))
