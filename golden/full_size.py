"""Steps in bfloat16 at the sizes that people train at, for a GPU. `scale` is ignored."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from golden.case import Case, Workload
from golden.cases.pairs import Contrastive

VOCAB = 128256


class Head(nn.Module):
    def __init__(self, width, vocab=VOCAB):
        super().__init__()
        self.head = nn.Linear(width, vocab, bias=False, dtype=torch.bfloat16)

    def forward(self, hidden, target):
        return F.cross_entropy(self.head(hidden).float(), target)


def hidden_states(tokens, width):
    return torch.randn(tokens, width, dtype=torch.bfloat16, requires_grad=True)


def head_8b(scale):
    """Llama 3 8B's head on 16,384 tokens."""
    return Workload(Head(4096), (hidden_states(16384, 4096), torch.randint(VOCAB, (16384,))))


class Distillation(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.student, self.teacher = Head(width).head, Head(width).head.requires_grad_(False)

    def forward(self, hidden, teacher_hidden, target):
        logits, soft = self.student(hidden).float(), F.softmax(self.teacher(teacher_hidden).float() / 2, -1)
        divergence = F.kl_div(F.log_softmax(logits / 2, -1), soft, reduction="batchmean")
        return 2 * divergence + 0.5 * F.cross_entropy(logits, target)


def distillation_1b(scale):
    """Two heads of Llama 3.2 1B on 8,192 tokens."""
    batch = hidden_states(8192, 2048), hidden_states(8192, 2048).detach(), torch.randint(VOCAB, (8192,))
    return Workload(Distillation(2048), batch)


def contrastive_32k(scale):
    return Workload(Contrastive(), (hidden_states(32768, 768), hidden_states(32768, 768)))


def llama(width, layers, vocab):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(4, width // 64),
        num_key_value_heads=max(1, width // 256),
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config).bfloat16()


def llama_step(width, layers, vocab, batch, length):
    """Forward, backward, clipping and AdamW."""
    model = llama(width, layers, vocab)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(tokens):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), norm

    return Workload(model, (torch.randint(vocab, (batch, length)),), step=step, optimizer=optimizer)


def llama_1b_step(scale):
    """Llama 3.2 1B's dimensions, with random weights, on 4 sequences of 2,048 tokens."""
    return llama_step(2048, 16, VOCAB, 4, 2048)


class LossOnly(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


def _forward_and_backward(batch, length):
    tokens = torch.randint(VOCAB, (batch, length))
    return Workload(LossOnly(llama(2048, 16, VOCAB)), (tokens,))


def llama_1b_batch(scale):
    return _forward_and_backward(8, 2048)


def llama_1b_long(scale):
    return _forward_and_backward(1, 32768)


_STEPS = head_8b, distillation_1b, contrastive_32k, llama_1b_step, llama_1b_batch, llama_1b_long
FULL_SIZE = {each.__name__: Case(each.__name__, each) for each in _STEPS}
