"""Whole models: tied embeddings, shifted labels, and logits that are returned but never read."""

import torch
import torch.nn.functional as F
from torch import nn

from golden.case import Workload, case

WIDTH, VOCAB, LENGTH = 48, 8009, 125


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens):
        logits = F.linear(self.mix(self.embedding(tokens)).tanh(), self.embedding.weight)
        return F.cross_entropy(logits[:, :-1].contiguous().view(-1, VOCAB), tokens[:, 1:].reshape(-1))


@case(at_most=1 / 5)
def shifted_labels_tied_embeddings(scale):
    return Workload(TiedModel(), (torch.randint(VOCAB, (4 * scale, 2 * LENGTH)),))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1))

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (3, -1)).transpose(1, 2) for part in self.qkv(self.norm1(x)).split(WIDTH, -1))
        x = x + self.project(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens, targets):
        positions = torch.arange(tokens.size(1), device=tokens.device)
        logits = self.head(self.blocks(self.tokens(tokens) + self.positions(positions)))
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


@case(at_most=1 / 5)
def gpt_returning_logits(scale):
    tokens = torch.randint(VOCAB, (8 * scale, LENGTH + 1))
    return Workload(GPT(), (tokens[:, :-1], tokens[:, 1:].contiguous()), loss=lambda output: output[1])


@case(at_most=1 / 5)
def transformers_llama(scale):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    tokens = torch.randint(VOCAB, (4 * scale, 2 * LENGTH))
    return Workload(LlamaForCausalLM(config), kwargs={"input_ids": tokens, "labels": tokens})
