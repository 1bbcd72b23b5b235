"""A small translation model with a copy loss, trained by truncated backpropagation.

The language is invented: each word has one translation, and names, which are outside the vocabulary, must be
copied. The encoder reads the whole source once. The decoder runs a few words at a time through
`lowtide.truncated_backward`, which shards each window's loss over the vocabulary.
"""

import argparse

import torch
from torch import nn

import lowtide

PAD, START, UNKNOWN = 0, 1, 2
VOCABULARY, COMMON_WORDS, NAMES = 4000, 40, 1000
LENGTH, BATCH, WIDTH = 24, 32, 48


def sentences():
    """Source and target, time first. Names have the ids from VOCABULARY up."""
    words = torch.randint(3, 3 + COMMON_WORDS, (LENGTH, BATCH))
    names = VOCABULARY + torch.randint(NAMES, words.shape)
    is_name = torch.rand(words.shape) < 0.2
    padding = torch.arange(LENGTH)[:, None] >= torch.randint(LENGTH // 2, LENGTH + 1, (BATCH,))
    source, target = torch.where(is_name, names, words), torch.where(is_name, names, VOCABULARY - words)
    return source.masked_fill(padding, PAD), target.masked_fill(padding, PAD)


def known(tokens):
    return tokens.masked_fill(tokens >= VOCABULARY, UNKNOWN)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.word, self.position = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.encoder, self.decoder = nn.LSTM(WIDTH, WIDTH), nn.LSTM(WIDTH, WIDTH)
        self.mix, self.gate, self.head = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, 1), nn.Linear(WIDTH, VOCABULARY)

    def encode(self, source, positions):
        embedded = self.word(known(source))
        encoded, state = self.encoder(embedded)
        return encoded + embedded + self.position(positions), state

    def forward(self, previous, target, positions, state, memory, source):
        """One window of the decoder."""
        decoded, state = self.decoder(self.word(known(previous)), state)
        scores = torch.einsum("tbw,sbw->tbs", decoded + self.position(positions), memory) / WIDTH**0.5
        attention = scores.masked_fill((source == PAD).T, -torch.inf).softmax(-1)
        hidden = self.mix(torch.cat([decoded, torch.einsum("tbs,sbw->tbw", attention, memory)], -1)).tanh()

        # A word is generated from the vocabulary, or copied from wherever the source has it.
        copying = self.gate(hidden).sigmoid().squeeze(-1)
        generated = self.head(hidden).softmax(-1).gather(-1, known(target)[..., None]).squeeze(-1)
        copied = (attention * (target[..., None] == source.T)).sum(-1)
        probability = (1 - copying) * generated * (target < VOCABULARY) + copying * copied

        counted, is_name = target != PAD, target >= VOCABULARY
        loss = -((probability + 1e-12).log() * counted).sum() / counted.sum()
        right = probability > 0.5
        return (
            loss,
            state,
            {"right": (right & counted).sum(), "names": is_name.sum(), "copied": (right & is_name).sum()},
        )


def train(steps, window, **options):
    torch.manual_seed(0)
    model = Translator()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    positions = torch.arange(LENGTH)[:, None]
    results = []
    for step in range(steps):
        source, target = sentences()
        previous = torch.cat([torch.full((1, BATCH), START), target[:-1]])
        memory, state = model.encode(source, positions)
        result = lowtide.truncated_backward(
            model,
            previous,
            target,
            positions,
            window=window,
            state=state,
            context={"memory": memory, "source": source},
            count=lambda previous, target, positions: (target != PAD).sum(),
            **options,
        )
        optimizer.step()
        optimizer.zero_grad()
        results.append(result)
        if step % 10 == 0 or step == steps - 1:
            right, copied = result.statistics["right"] / result.count, result.statistics["copied"]
            print(
                f"step {step:3}  loss {result.loss:.3f}  right {right:.0%}  names {copied}/{result.statistics['names']}"
            )
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--window", type=int, default=8)
    parser.add_argument("--executor", choices=["aten", "inductor"], default="aten")
    train(**vars(parser.parse_args()), budget="min")
