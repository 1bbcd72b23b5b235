"""Mini-batches whose losses or outputs are kept in a list, in each spelling, and lists that cannot be streamed."""

import torch
import torch.nn.functional as F
from torch import nn

from golden.case import Workload, case

WIDTH, HIDDEN, CLASSES, ROWS, COUNT = 24, 512, 10, 1024, 6
# These show streaming alone. By default each mini-batch may be sharded as well.
STREAMED = {"at_most": 1 / 2, "disable": ["shard", "recompute"]}


class Listed(nn.Module):
    def __init__(self, objective, middle=()):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(WIDTH, HIDDEN), *middle, nn.GELU(), nn.Linear(HIDDEN, CLASSES))
        self.objective = objective

    def forward(self, batches):
        return self.objective(self.net, batches)


def listed(objective, scale, rows=(ROWS,) * COUNT, middle=()):
    batches = [(torch.randn(size * scale, WIDTH), torch.randint(CLASSES, (size * scale,))) for size in rows]
    return Workload(Listed(objective, middle), (batches,))


def losses(net, batches, **options):
    return [F.cross_entropy(net(x), y, **options) for x, y in batches]


@case(**STREAMED)
def list_summed(scale):
    return listed(lambda net, batches: sum(losses(net, batches)), scale)


@case(**STREAMED)
def list_stacked(scale):
    return listed(lambda net, batches: torch.stack(losses(net, batches)).mean(), scale)


@case(**STREAMED)
def list_of_per_sample_losses(scale):
    return listed(lambda net, batches: torch.cat(losses(net, batches, reduction="none")).mean(), scale)


@case(**STREAMED)
def list_as_running_total_with_weights(scale):
    def objective(net, batches):
        total = 0
        for index, (x, y) in enumerate(batches):
            total += 0.9**index * F.cross_entropy(net(x), y)
        return total

    return listed(objective, scale)


@case(**STREAMED)
def list_of_unequal_batches(scale):
    """A mean of means, which is not the mean over all samples and must stay as it is written."""
    rows = (ROWS, ROWS, ROWS, ROWS, ROWS, 301)
    return listed(lambda net, batches: sum(losses(net, batches)) / len(batches), scale, rows)


@case(**STREAMED)
def list_with_a_late_divisor(scale):
    def objective(net, batches):
        total = mistakes = 0
        for x, y in batches:
            logits = net(x)
            total = total + F.cross_entropy(logits, y, reduction="sum")
            mistakes = mistakes + (logits.argmax(1) != y).sum()
        return total / mistakes

    return listed(objective, scale)


@case(**STREAMED)
def list_of_outputs_scored_later(scale):
    def objective(net, batches):
        outputs = [net(x) for x, _ in batches]
        scores = [F.cross_entropy(output, y) for output, (_, y) in zip(outputs, batches, strict=True)]
        return sum(scores) + 0.1 * sum(output.square().mean() for output in outputs)

    return listed(objective, scale)


@case(**STREAMED)
def list_with_dropout_and_batch_norm(scale):
    work = listed(lambda net, batches: sum(losses(net, batches)), scale, middle=(nn.BatchNorm1d(HIDDEN), nn.Dropout()))
    work.model.net[0].bias = None  # before BatchNorm its gradient is zero but for rounding
    return work


@case(**STREAMED)
def list_with_a_hessian_vector_product(scale):
    work = listed(lambda net, batches: sum(losses(net, batches)) / len(batches), scale, (ROWS // 2,) * 4)
    weights = list(work.model.parameters())

    def step(batches, vector):
        loss = work.model(batches)
        gradient = torch.autograd.grad(loss, weights, create_graph=True)
        return loss.detach(), [g.detach() for g in gradient], torch.autograd.grad(gradient, weights, vector)

    return Workload(work.model, (*work.args, [torch.randn_like(weight) for weight in weights]), step=step)


@case(disable=["shard", "recompute"])
def list_coupled_by_a_softmax(scale):
    def objective(net, batches):
        scores = torch.cat([net(x) for x, _ in batches])
        return -scores.log_softmax(0)[::7].mean()

    work = listed(objective, scale)
    work.model.net[-1].bias = None  # a softmax over the samples cancels it
    return work


@case(disable=["shard", "recompute"])
def list_returned_to_the_caller(scale):
    work = listed(lambda net, batches: torch.stack(losses(net, batches)), scale)
    work.loss = torch.sum
    return work
