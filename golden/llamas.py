"""Three ways to fine-tune a deep transformers Llama, at sizes for a CPU, and what libraries do about their memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IGNORE = -100
Batch = dict[str, Tensor]


def _llama(width: int, layers: int, vocabulary: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 1 << 16}
    config = LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=True, use_cache=False, **sizes, **heads)
    return LlamaForCausalLM(config)


def full(sequences: int = 8) -> tuple[nn.Module, Batch]:
    tokens = torch.randint(12000, (sequences, 256))
    return _llama(192, 12, 12000), {"input_ids": tokens, "labels": tokens.clone()}


def lora(sequences: int = 8) -> tuple[nn.Module, Batch]:
    """Padded instructions, with a loss on the second half of each."""
    from peft import LoraConfig, inject_adapter_in_model

    adapters = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tokens, lengths = torch.randint(12000, (sequences, 256)), torch.randint(160, 257, (sequences, 1))
    present = torch.arange(256) < lengths
    labels = torch.where(present & (torch.arange(256) >= lengths // 2), tokens, IGNORE)
    batch = {"input_ids": tokens, "labels": labels, "attention_mask": present.long()}
    return inject_adapter_in_model(adapters, _llama(192, 12, 12000)), batch


def long(sequences: int = 1) -> tuple[nn.Module, Batch]:
    tokens = torch.randint(8000, (sequences, 4096))
    return _llama(128, 8, 8000), {"input_ids": tokens, "labels": tokens.clone()}


MODELS: dict[str, Callable[..., tuple[nn.Module, Batch]]] = {"full": full, "lora": lora, "long": long}


def checkpointed(model: Any) -> Callable[..., Tensor]:
    """The model's own checkpointing of each layer, and its head in eight shards over the rows that have a label."""
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def loss_of(labels: Tensor, **inputs: Tensor) -> Tensor:
        counts = labels[:, 1:] != IGNORE
        hidden = model.model(**inputs).last_hidden_state[:, :-1][counts]
        return ShardedLoss.apply(hidden, model.lm_head.weight, labels[:, 1:][counts])

    return loss_of


class ShardedLoss(torch.autograd.Function):
    """Forward makes the gradients, so that nothing is computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        total, of_hidden = hidden.new_zeros(()), []
        of_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for rows, wanted in zip(hidden.tensor_split(8), labels.tensor_split(8), strict=True):
            scores = F.linear(rows, weight)
            scores -= scores.logsumexp(1, keepdim=True)
            total += F.nll_loss(scores, wanted, reduction="sum")
            scores.exp_()[torch.arange(len(rows)), wanted] -= 1
            of_hidden.append(scores @ weight)
            if of_weight is not None:
                of_weight.addmm_(scores.T, rows)
            del scores
        ctx.made = [torch.cat(of_hidden), of_weight]
        return total / len(labels)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        made, ctx.made = ctx.made, None
        scale = upstream / len(made[0])
        return *(each if each is None else each.mul_(scale) for each in made), None
