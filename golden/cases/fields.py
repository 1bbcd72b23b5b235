"""What people outside language modelling run out of memory on. docs/benchmarks.md has the figures."""

import torch
import torch.nn.functional as F
from torch import nn

from golden.case import Workload, case


def features(*shape):
    return torch.randn(shape, requires_grad=True)


class EntropyBonus(nn.Module):
    """A policy that takes each sequence's softmax alone, in the hope of saving memory."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(48, 6001)

    def forward(self, hidden, actions, advantages):
        terms = []
        for logits, taken, advantage in zip(self.head(hidden), actions, advantages, strict=True):
            log_probs = logits.log_softmax(-1)
            entropy = -(log_probs.exp() * log_probs).sum(-1)
            terms.append((advantage * log_probs.gather(1, taken[:, None])[:, 0]).mean() + 0.01 * entropy.mean())
        return -sum(terms) / len(terms)


@case(at_most=1 / 5)
def policy_in_a_loop_over_rows(scale):
    steps = 151 * scale
    return Workload(EntropyBonus(), (features(6, steps, 48), torch.randint(6001, (6, steps)), 1 + torch.rand(6, steps)))


class EdgeScores(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.score = nn.Linear(32, 32), nn.Linear(64, 2)

    def forward(self, nodes):
        own, count = self.embed(nodes), len(nodes)
        pairs = torch.cat([own[:, None].expand(-1, count, -1), own[None].expand(count, -1, -1)], -1)
        attention = F.leaky_relu(self.score(pairs), 0.2).softmax(1)
        return torch.einsum("ijh,jd->ihd", attention, own).square().mean()


@case(at_most=1 / 8)
def scores_of_joined_pairs(scale):
    return Workload(EdgeScores(), (features(451 * scale, 32),))


class LowRankKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(24, 24), nn.Linear(24, 24)

    def forward(self, points, values):
        return (self.left(points).sigmoid() @ self.right(points).sigmoid().T @ values / len(points)).square().mean()


@case(at_most=1 / 20)
def products_in_a_wide_order(scale):
    return Workload(LowRankKernel(), (features(3001 * scale, 24), 1 + torch.rand(3001 * scale, 8)))


class GatedMessages(nn.Module):
    """A continuous filter on each bond's length, as in models of molecules."""

    def __init__(self):
        super().__init__()
        self.atoms = nn.Parameter(torch.randn(1500, 48))
        self.filter = nn.Sequential(nn.Linear(16, 96), nn.SiLU(), nn.Linear(96, 48))
        self.energy = nn.Linear(48, 1)

    def forward(self, sender, receiver, length):
        basis = (-(length[:, None] - torch.linspace(0, 1, 16, device=length.device)).square() * 20).exp()
        messages = self.atoms[sender] * self.filter(basis)
        received = self.atoms.scatter_add(0, receiver[:, None].expand_as(messages), messages)
        return self.energy(received.tanh()).square().mean()


@case(at_most=1 / 5)
def messages_along_edges(scale):
    edges = 50_001 * scale
    return Workload(GatedMessages(), (torch.randint(1500, (edges,)), torch.randint(1500, (edges,)), torch.rand(edges)))


@case(at_most=1 / 2)
def gradient_penalty(scale):
    """The R1 penalty of a discriminator, which differentiates its convolutions twice."""
    layers = [layer for width in (3, 16, 16) for layer in (nn.Conv2d(width, 16, 3, padding=1), nn.Softplus())]
    model = nn.Sequential(*layers, nn.Conv2d(16, 1, 1))

    def step(images):
        scores = model(images).mean((1, 2, 3))
        (slope,) = torch.autograd.grad(scores.sum(), images, create_graph=True)
        loss = F.softplus(-scores).mean() + 1e4 * slope.square().sum((1, 2, 3)).mean()
        return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))

    return Workload(model, (features(18 * scale, 3, 48, 48),), step=step)


class AdditiveAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.score = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 1, bias=False)

    def forward(self, queries, keys):
        energies = F.dropout((self.query(queries)[:, :, None] + self.key(keys)[:, None]).tanh(), 0.1)
        return (self.score(energies).squeeze(-1).softmax(-1) @ keys).square().mean()


@case(at_most=1 / 4)
def dropout_on_the_wide_tensor(scale):
    return Workload(AdditiveAttention(), (features(14 * scale, 101, 32), features(14 * scale, 103, 32)))


class OuterProductMean(nn.Module):
    """It updates a protein's table of pairs from an alignment of sequences."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(32, 16), nn.Linear(32, 16)
        self.norm, self.out = nn.LayerNorm(256), nn.Linear(256, 16)

    def forward(self, alignment):
        outer = torch.einsum("isa,jsb->ijab", self.left(alignment), self.right(alignment))
        return self.out(self.norm(outer.flatten(2))).square().mean()


@case(at_most=1 / 5)
def outer_products_of_residues(scale):
    return Workload(OuterProductMean(), (features(161 * scale, 24, 32),))


class GatedMemory(nn.Module):
    """Linear attention as a recurrence, whose writes are made for all steps before the loop."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(64, 4 * 64)

    def forward(self, x):
        query, key, value, gate = self.project(x).chunk(4, -1)
        writes, keeps = key[..., None] * value[..., None, :], gate.sigmoid()[..., None]
        memory, reads = x.new_zeros(len(x), 64, 64), []
        for step in range(x.shape[1]):
            memory = keeps[:, step] * memory + writes[:, step]
            reads.append((query[:, step, :, None] * memory).sum(1))
        return torch.stack(reads).square().mean()


@case(at_most=1 / 3)
def recurrence_over_time(scale):
    return Workload(GatedMemory(), (features(62 * scale, 24, 64),))


class Transcriber(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters = nn.Linear(48, 4001)

    def forward(self, sound, text, frames, letters):
        scores = self.characters(sound).transpose(0, 1).log_softmax(2)
        frames, letters = frames.clamp(max=len(scores)), letters.clamp(max=text.shape[1])
        return F.ctc_loss(scores, text, frames, letters, zero_infinity=True)


@case(at_most=1 / 5)
def ctc_over_a_large_alphabet(scale):
    count = 14 * scale
    lengths = torch.randint(80, 102, (count,)), torch.randint(5, 13, (count,))
    return Workload(Transcriber(), (features(count, 101, 48), torch.randint(1, 4001, (count, 12)), *lengths))


class PosedPoints(nn.Module):
    """`inv` checks its result, which is an effect that must not switch the rewrites off."""

    def __init__(self):
        super().__init__()
        self.pose = nn.Parameter(torch.eye(4) + 0.1 * torch.randn(4, 4))
        self.embed, self.head = nn.Linear(4, 48), nn.Linear(48, 3001)

    def forward(self, points, labels):
        return F.cross_entropy(self.head(self.embed(points @ torch.linalg.inv(self.pose)).relu()), labels)


@case(at_most=1 / 5)
def inverse_beside_a_head(scale):
    return Workload(PosedPoints(), (torch.randn(1999 * scale, 4), torch.randint(3001, (1999 * scale,))))
