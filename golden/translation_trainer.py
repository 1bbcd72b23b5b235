"""A translation trainer whose loss is outside the model, and the same trainer sharded by hand.

It calls the model's generator itself, in windows of two lengths. Its criterion builds a smoothed target, and its
accuracy edits a copy of the scores sentence by sentence.
"""

import torch
import torch.nn.functional as F
from torch import nn

from golden.case import Case, Workload

LENGTH, WINDOW, SOURCE_LENGTH, WIDTH, VOCAB = 22, 12, 6, 16, 3001
PAD = 0


class CopyingGenerator(nn.Module):
    """Its scores have a column for each word of the vocabulary, and then one for each position of the source."""

    def __init__(self):
        super().__init__()
        self.words, self.gate = nn.Linear(WIDTH, VOCAB), nn.Linear(WIDTH, 1)

    def forward(self, hidden, attention):
        logits = self.words(hidden)
        logits[:, PAD] = -torch.inf
        gate = self.gate(hidden).sigmoid()
        return torch.cat([logits.softmax(-1) * (1 - gate), attention * gate], -1)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.generator = nn.Embedding(VOCAB, WIDTH), CopyingGenerator()

    def forward(self, source, previous):
        memory, queries = self.embedding(source), self.embedding(previous)
        attention = torch.einsum("tbd,bsd->tbs", queries, memory).softmax(-1)
        return (queries + torch.einsum("tbs,bsd->tbd", attention, memory)).tanh(), attention


class SmoothedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("floor", torch.full((1, VOCAB + SOURCE_LENGTH), 0.1 / VOCAB))

    def forward(self, scores, target):
        smoothed = self.floor.repeat(len(target), 1).scatter_(1, target[:, None], 0.9)
        smoothed.masked_fill_((target == PAD)[:, None], 0)
        return F.kl_div((scores + 1e-9).log(), smoothed, reduction="sum")


def count_correct(scores, source, target):
    """A copied word counts as its entry in the vocabulary, if it has one."""
    merged = scores.clone().view(-1, len(source), scores.shape[1])
    for sentence, words in enumerate(source):
        if len(known := (words % 3 > 0).nonzero().flatten()):
            own = merged[:, sentence]
            own.index_add_(1, words[known], own.index_select(1, VOCAB + known))
            own.index_fill_(1, VOCAB + known, 0.0)
    return (merged.argmax(-1) == target).sum().item()


class Trainer:
    """With `shard`, it takes that many positions at a time through the generator, the loss and their backward."""

    def __init__(self, shard=None):
        self.parts = nn.ModuleDict({"model": Translator(), "criterion": SmoothedLoss()})
        self.shard = shard

    def __call__(self, source, target):
        self.parts.zero_grad()
        windows = zip(target[:-1].split(WINDOW), target[1:].split(WINDOW), strict=True)
        losses, counts = zip(*(each for window in windows for each in self._window(source, *window)), strict=True)
        return sum(losses), torch.tensor(sum(counts))

    def _window(self, source, previous, target):
        outputs = self.parts["model"](source, previous)
        if self.shard is None:
            return [self._scored(*outputs, source, target)]
        leaves = [each.detach().requires_grad_() for each in outputs]
        shards = zip(*(each.split(self.shard) for each in (*leaves, target)), strict=True)
        results = [self._scored(hidden, attention, source, labels) for hidden, attention, labels in shards]
        torch.autograd.backward(outputs, [leaf.grad for leaf in leaves])
        return results

    def _scored(self, hidden, attention, source, target):
        scores = self.parts["model"].generator(hidden.flatten(0, 1), attention.flatten(0, 1))
        loss = self.parts["criterion"](scores, target.flatten()) / len(source)
        correct = count_correct(scores, source, target)
        loss.backward()
        return loss.detach(), correct


def _workload(scale, shard=None):
    trainer, sentences = Trainer(shard), 24 * scale
    source, target = torch.randint(1, VOCAB, (sentences, SOURCE_LENGTH)), torch.randint(1, VOCAB, (LENGTH, sentences))
    target[::3] = source[:, 0]
    target[LENGTH * 3 // 4 :, ::2] = PAD
    return Workload(trainer.parts, (source, target), step=trainer)


TRAINER = Case("translation_trainer", _workload)
BY_HAND = Case("translation_trainer_by_hand", lambda scale: _workload(scale, shard=2))
