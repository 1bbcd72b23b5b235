"""Small models whose activations outweigh their weights, so that a plan divides their batch."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, VOCABULARY, IGNORE = 32, 96, -100


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.dropout = dropout
        self.first, self.second = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.mix, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x, mask=None):
        q, k, v = self.mix(self.first(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), self.dropout)
        return x + self.down(F.dropout(F.gelu(self.up(self.second(x))), self.dropout))


class Encoder(nn.Module):
    def __init__(self, depth=2, dropout=0.0):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(depth))

    def forward(self, tokens, mask=None):
        x = self.words(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return x


class Decoder(nn.Module):
    """Its head is tied, and its classes are weighted, so that the loss's divisor needs the whole batch."""

    def __init__(self, depth=2, dropout=0.0):
        super().__init__()
        self.encoder = Encoder(depth, dropout)
        self.register_buffer("class_weights", torch.rand(VOCABULARY) + 0.1)

    def forward(self, tokens, labels, present=None):
        mask = None
        if present is not None:
            positions = torch.arange(tokens.size(1), device=tokens.device)
            mask = (positions[:, None] >= positions) & present[:, None, None, :]
        logits = F.linear(self.encoder(tokens, mask), self.encoder.words.weight) / WIDTH
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), self.class_weights.float())


def text(samples=11, length=64):
    """The first sample has no label at all, and the others have uneven numbers of them."""
    tokens = torch.randint(VOCABULARY, (samples, length))
    return tokens, tokens.roll(-1, 1).masked_fill(
        torch.rand(samples, length) > torch.linspace(0, 1, samples)[:, None], IGNORE
    )


class Retriever(nn.Module):
    def __init__(self, dropout=0.0, pool=torch.mean, depth=2):
        super().__init__()
        self.encoder, self.pool = Encoder(depth, dropout), pool

    def forward(self, queries, passages):
        left, right = (F.normalize(self.pool(self.encoder(side), 1)) for side in (queries, passages))
        return F.cross_entropy(5 * left @ right.T, torch.arange(len(left), device=left.device))


class Preferences(nn.Module):
    """The chosen and the rejected answers are the two halves of one batch."""

    def __init__(self):
        super().__init__()
        self.encoder, self.head = Encoder(), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, chosen, rejected):
        tokens = torch.cat([chosen, rejected])
        scores = self.head(self.encoder(tokens)).log_softmax(-1).gather(-1, tokens[..., None]).mean((1, 2))
        better, worse = scores.chunk(2)
        return -F.logsigmoid(better - worse).mean()


class Segmenter(nn.Module):
    def __init__(self, norm=lambda width: nn.GroupNorm(2, width)):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), norm(8), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1), norm(8), nn.Tanh())
        self.up = nn.Sequential(nn.Conv2d(16, 8, 3, padding=1), norm(8), nn.SiLU(), nn.ConvTranspose2d(8, 3, 1))

    def forward(self, images, targets):
        skip = self.down(images)
        larger = F.interpolate(self.middle(skip), scale_factor=2.0, mode="bilinear")
        return F.mse_loss(F.avg_pool2d(self.up(torch.cat([larger, skip], 1)), 2), targets)


def images(samples=11):
    return torch.randn(samples, 3, 32, 32), torch.randn(samples, 3, 16, 16)
