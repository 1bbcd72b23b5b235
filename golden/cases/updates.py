"""Optimizers in each usual spelling, alone and inside a whole step, and what stands in the way of an early update."""

import torch
from torch import nn

from golden import optimizers
from golden.case import Workload, case

WIDTH = 1024


class Stack(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth))

    def forward(self, x, y):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return (x - y).square().mean(-1).mean()


def with_gradients():
    model = Stack(depth=2)
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    return model


def update_alone(make):
    model = with_gradients()
    optimizer = make(model.parameters())
    return Workload(model, step=lambda: optimizer.step(), optimizer=optimizer)


@case(at_most=1 / 4)
def update_rebinding_state(scale):
    return update_alone(optimizers.TextbookAdamW)


@case(at_most=1 / 20)
def update_assigning_data(scale):
    return update_alone(optimizers.Momentum)


@case(at_most=1 / 2)
def update_by_copy(scale):
    return update_alone(optimizers.RMSprop)


@case()
def update_through_data_in_place(scale):
    return update_alone(optimizers.InPlaceAdam)


@case(at_most=2 / 5)
def update_lamb(scale):
    return update_alone(optimizers.Lamb)


@case(at_most=1 / 2)
def update_with_python_arithmetic(scale):
    return update_alone(optimizers.Averaging)


@case(at_most=0.67)
def update_that_reads_numbers(scale):
    return update_alone(optimizers.Distance)


@case(at_most=0.51)
def update_stock_foreach(scale):
    return update_alone(lambda parameters: torch.optim.AdamW(parameters, foreach=True))


@case(at_most=1 / 20)
def update_without_an_optimizer(scale):
    model = with_gradients()
    velocities = [torch.randn_like(p) for p in model.parameters()]

    @torch.no_grad()
    def update():
        for index, p in enumerate(model.parameters()):
            velocities[index] = 0.9 * velocities[index] + p.grad
            p -= 0.1 * velocities[index]

    return Workload(model, step=update)


@case()
def update_keeping_old_state(scale):
    return update_alone(optimizers.Remembering)


def whole_step(scale, make, before_update=lambda model: None, rows=24):
    model = Stack()
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)

    def step(x, y):
        loss = model(x, y)
        loss.backward()
        norm = before_update(model)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.item(), norm

    return Workload(model, data(rows * scale), step=step, optimizer=optimizer)


def data(rows):
    return torch.randn(rows, WIDTH), torch.randn(rows, WIDTH)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def clip_by_norm(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@case(at_most=2 / 5)
def step_with_adamw(scale):
    return whole_step(scale, torch.optim.AdamW)


@case(at_most=2 / 5)
def step_clipped_by_value(scale):
    return whole_step(scale, optimizers.Lion, lambda model: nn.utils.clip_grad_value_(model.parameters(), 1e-3))


@case(at_most=1 / 2)
def step_with_closure_and_groups(scale):
    model = Stack()
    first, *rest = model.parameters()
    idle = nn.Parameter(torch.ones(WIDTH))
    optimizer = optimizers.TextbookAdamW([{"params": [first, idle], "decay": 0.0}, {"params": rest, "lr": 1e-3}])

    def step(x, y):
        def closure():
            loss = model(x, y)
            loss.backward()
            return loss

        loss = optimizer.step(closure)
        optimizer.zero_grad()
        return loss

    return Workload(model, data(20 * scale), step=step, optimizer=optimizer)


@case(at_most=1 / 3, budget="min")
def step_clipped_from_factors(scale):
    return whole_step(scale, sgd, clip_by_norm)


@case(disable=["shard", "recompute"])
def step_clipped_with_a_large_batch(scale):
    return whole_step(scale, sgd, clip_by_norm, rows=600)


@case()
def step_with_coupled_parameters(scale):
    return whole_step(scale, optimizers.GlobalTrust)


@case()
def step_returning_gradients(scale):
    model = Stack()
    optimizer = sgd(model.parameters())

    def step(x, y):
        model(x, y).backward()
        optimizer.step()
        gradients = [p.grad for p in model.parameters()]
        optimizer.zero_grad()
        return gradients

    return Workload(model, data(24 * scale), step=step, optimizer=optimizer)


@case()
def step_with_an_untraceable_update(scale):
    return whole_step(scale, optimizers.Branching)


@case(offload="optimizer")
def step_with_offloaded_state(scale):
    return whole_step(scale, torch.optim.AdamW)
