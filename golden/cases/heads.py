"""A linear head and a cross-entropy, with the additions that hand-written fused kernels do not take."""

import torch
import torch.nn.functional as F
from torch import nn

from golden.case import Workload, case

# No round numbers, so that the last shard is short.
TOKENS, WIDTH, VOCAB = 1999, 64, 4001
IGNORED = -100


def hidden_and_target(tokens, width=WIDTH, dtype=torch.float32):
    target = torch.randint(VOCAB, (tokens,))
    target[tokens // 3 : tokens // 2] = IGNORED
    return torch.randn(tokens, width, dtype=dtype, requires_grad=True), target


class Head(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.head = nn.Linear(width, VOCAB, bias=False)

    def forward(self, hidden, target):
        return F.cross_entropy(self.head(hidden).float(), target)


@case(at_most=1 / 5)
def lm_head(scale):
    return Workload(Head(), hidden_and_target(TOKENS * scale))


@case(at_most=1 / 5, low_precision=True)
def lm_head_bfloat16(scale):
    # Narrow, since many CPUs emulate bfloat16 matmuls.
    return Workload(Head(16).bfloat16(), hidden_and_target(TOKENS * scale, 16, torch.bfloat16))


class SmoothedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, VOCAB)
        self.criterion = nn.CrossEntropyLoss(weight=torch.rand(VOCAB) + 0.5, label_smoothing=0.1)

    def forward(self, hidden, target):
        return self.criterion(self.head(hidden), target)


@case(at_most=1 / 5)
def smoothing_and_class_weights(scale):
    return Workload(SmoothedHead(), hidden_and_target(TOKENS * scale))


class CappedHead(Head):
    def forward(self, hidden, target):
        logits = 30 * torch.tanh(self.head(hidden) / 30)
        z_loss = logits.logsumexp(-1).square().mean()
        with torch.no_grad():
            accuracy = (logits.argmax(-1) == target).float().mean()
            top5 = (logits.topk(5).indices == target[:, None]).any(-1).sum()
        return {"loss": F.cross_entropy(logits, target) + 1e-2 * z_loss, "accuracy": accuracy, "top5": top5}


@case(at_most=1 / 5)
def soft_cap_z_loss_and_metrics(scale):
    model, (hidden, target) = CappedHead(), hidden_and_target(1201 * scale)
    with torch.no_grad():  # some right answers, or the metrics would be zero however they were computed
        hidden[::3] += 40 * model.head.weight[target[::3]]
    return Workload(model, (hidden, target))


class WeightedHead(Head):
    def forward(self, hidden, target, weights):
        losses = F.cross_entropy(self.head(hidden), target, reduction="none")
        return (losses * weights).sum() / weights.sum()


@case(at_most=1 / 5)
def per_token_weights(scale):
    weights = torch.rand(TOKENS * scale)
    weights[0] = 0
    return Workload(WeightedHead(), (*hidden_and_target(TOKENS * scale), weights))
