"""Losses with two heads, or whose per-token values feed an objective that couples them."""

import torch
import torch.nn.functional as F
from torch import nn

from golden.case import Workload, case

WIDTH, VOCAB, LENGTH = 64, 4001, 151


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.frozen = nn.Linear(WIDTH, VOCAB, bias=False).requires_grad_(False)


class Distillation(TwoHeads):
    def forward(self, hidden, teacher_hidden, target):
        logits, soft = self.head(hidden), F.softmax(self.frozen(teacher_hidden) / 2, -1)
        divergence = F.kl_div(F.log_softmax(logits / 2, -1), soft, reduction="batchmean")
        return 2 * divergence + 0.5 * F.cross_entropy(logits, target)


@case(at_most=1 / 5)
def distillation(scale):
    tokens = 1201 * scale
    hidden = torch.randn(tokens, WIDTH, requires_grad=True)
    return Workload(Distillation(), (hidden, torch.randn(tokens, WIDTH), torch.randint(VOCAB, (tokens,))))


def token_log_probs(logits, tokens):
    return logits.log_softmax(-1).gather(-1, tokens.unsqueeze(-1)).squeeze(-1)


def completions(count):
    """Hidden states, tokens, and a mask of each sequence's own length."""
    mask = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH, (count, 1))
    return torch.randn(count, LENGTH, WIDTH, requires_grad=True), torch.randint(VOCAB, (count, LENGTH)), mask


class Preference(TwoHeads):
    """Direct preference optimisation: the batch is the chosen sequences, then the rejected ones."""

    def forward(self, hidden, tokens, mask, reference_hidden):
        policy = (token_log_probs(self.head(hidden), tokens) * mask).sum(-1)
        with torch.no_grad():
            reference = (token_log_probs(self.frozen(reference_hidden), tokens) * mask).sum(-1)
        chosen, rejected = (0.1 * (policy - reference)).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean(), (chosen > rejected).sum()


@case(at_most=1 / 5)
def preference_loss(scale):
    hidden, tokens, mask = completions(12 * scale)
    return Workload(Preference(), (hidden, tokens, mask, torch.randn_like(hidden)))


class ClippedPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, hidden, tokens, mask, old_log_probs, rewards):
        logits = self.head(hidden) / 0.7
        ratio = torch.exp(token_log_probs(logits, tokens) - old_log_probs)
        advantage = ((rewards - rewards.mean()) / rewards.std())[:, None]
        entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
        per_token = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.1 * entropy
        return ((per_token * mask).sum(-1) / mask.sum(-1)).mean()


@case(at_most=1 / 5)
def policy_loss(scale):
    model, (hidden, tokens, mask) = ClippedPolicy(), completions(8 * scale)
    with torch.no_grad():  # near the current policy, so that some ratios are clipped and some are not
        old_log_probs = token_log_probs(model.head(hidden) / 0.7, tokens) + 0.2 * torch.randn(tokens.shape)
    return Workload(model, (hidden, tokens, mask, old_log_probs, torch.randn(len(tokens))))
