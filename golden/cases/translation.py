"""Translation losses: a dense smoothed target, padding, a copy mechanism, and statistics from the same pass."""

import torch
import torch.nn.functional as F
from torch import nn

from golden.case import Workload, case

LENGTH, SOURCE_LENGTH, WIDTH, VOCAB = 37, 20, 64, 4001
PAD = 0


def smoothed_divergence(log_prob, target):
    smoothed = torch.full_like(log_prob, 0.1 / (VOCAB - 2))
    smoothed[:, PAD] = 0
    smoothed.scatter_(1, target[:, None], 0.9)
    smoothed.masked_fill_((target == PAD)[:, None], 0)
    return F.kl_div(log_prob, smoothed, reduction="sum")


def output_and_target(sentences):
    target = torch.randint(1, VOCAB, (LENGTH, sentences))
    target[LENGTH * 3 // 4 :, ::2] = PAD
    return torch.randn(LENGTH, sentences, WIDTH, requires_grad=True), target


class GeneratorLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(WIDTH, VOCAB), nn.LogSoftmax(-1))

    def forward(self, output, target):
        return smoothed_divergence(self.generator(output.view(-1, WIDTH)), target.view(-1)) / target.size(1)


@case(at_most=1 / 5)
def translation_per_sentence(scale):
    return Workload(GeneratorLoss(), output_and_target(40 * scale))


class CopyGeneratorLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.gate = nn.Linear(WIDTH, VOCAB), nn.Linear(WIDTH, 1)
        self.register_buffer("correct", torch.zeros((), dtype=torch.long))

    def forward(self, output, attention, source, target):
        gate = torch.sigmoid(self.gate(output))
        generated = self.generator(output).softmax(-1) * (1 - gate)
        log_prob = (generated.scatter_add(-1, source.expand_as(attention), attention * gate) + 1e-9).log()
        log_prob, target = log_prob.flatten(0, 1), target.flatten()
        real = target.ne(PAD)
        loss_sum, words = smoothed_divergence(log_prob, target), real.sum()
        self.correct += (log_prob.argmax(1).eq(target) & real).sum()
        gate_loss = (gate.flatten() * real).sum()
        return (loss_sum + 2 * gate_loss) / words, {"loss_sum": loss_sum.detach(), "words": words}


@case(at_most=1 / 5)
def translation_with_copy_gate(scale):
    sentences = 28 * scale
    output, target = output_and_target(sentences)
    attention = torch.randn(LENGTH, sentences, SOURCE_LENGTH).softmax(-1).requires_grad_()
    source = torch.randint(1, VOCAB, (sentences, SOURCE_LENGTH))
    target[::4] = source[:, 0]
    return Workload(CopyGeneratorLoss(), (output, attention, source, target))
