"""Optimizers as people write them, one for each usual spelling."""

import math

import torch
from torch.optim import Optimizer


def with_gradients(optimizer):
    for group in optimizer.param_groups:
        for p in group["params"]:
            if p.grad is not None:
                yield group, p, optimizer.state[p]


class TextbookAdamW(Optimizer):
    """Rebinds its state, counts steps in Python and updates with `-=`."""

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "decay": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group, p, state in with_gradients(self):
            beta1, beta2 = group["betas"]
            if not state:
                state.update(t=0, m=torch.zeros_like(p), v=torch.zeros_like(p))
            state["t"] += 1
            state["m"] = beta1 * state["m"] + (1 - beta1) * p.grad
            state["v"] = beta2 * state["v"] + (1 - beta2) * p.grad * p.grad
            m_hat = state["m"] / (1 - beta1 ** state["t"])
            v_hat = state["v"] / (1 - beta2 ** state["t"])
            p -= group["lr"] * (m_hat / (v_hat.sqrt() + group["eps"]) + group["decay"] * p)
        return loss


class InPlaceAdam(Optimizer):
    """The style of older libraries: `.data`, `math.sqrt`, and the rate passed as `value` and `alpha`."""

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group, p, state in with_gradients(self):
            if len(state) == 0:
                state["step"] = 0
                state["exp_avg"] = torch.zeros_like(p.data)
                state["exp_avg_sq"] = torch.zeros_like(p.data)
            state["step"] += 1
            grad, exp_avg, exp_avg_sq = p.grad.data, state["exp_avg"], state["exp_avg_sq"]
            exp_avg.mul_(0.9).add_(grad, alpha=0.1)
            exp_avg_sq.mul_(0.99).addcmul_(grad, grad, value=0.01)
            step_size = group["lr"] * math.sqrt(1 - 0.99 ** state["step"]) / (1 - 0.9 ** state["step"])
            p.data.addcdiv_(exp_avg, exp_avg_sq.sqrt().add_(1e-6), value=-step_size)
            p.data.add_(p.data, alpha=-group["lr"] * 0.01)


class Momentum(Optimizer):
    """Assigns to `p.data`, and warms up on a counter of its own."""

    def __init__(self, params, lr=1e-1):
        super().__init__(params, {"lr": lr})
        self.steps = 0

    def step(self):
        self.steps += 1
        for group, p, state in with_gradients(self):
            state["velocity"] = 0.9 * state.get("velocity", 0) + p.grad
            p.data = p.data - group["lr"] * min(1.0, self.steps / 4) * state["velocity"]


class RMSprop(Optimizer):
    """Writes with `copy_` and `p.data -=`."""

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr})
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["square"] = torch.zeros_like(p)

    @torch.no_grad()
    def step(self):
        for group, p, state in with_gradients(self):
            state["square"].copy_(0.99 * state["square"] + 0.01 * p.grad**2)
            p.data -= group["lr"] * p.grad / (state["square"].sqrt() + 1e-6)


class Lion(Optimizer):
    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group, p, state in with_gradients(self):
            if "m" not in state:
                state["m"] = torch.zeros_like(p)
            p.copy_(p * (1 - group["lr"] * 0.1) - group["lr"] * torch.sign(0.9 * state["m"] + 0.1 * p.grad))
            state["m"] = state["m"] + 0.01 * (p.grad - state["m"])


class Lamb(Optimizer):
    """Scales each update by two norms, so a parameter's chain is not one loop."""

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group, p, state in with_gradients(self):
            if not state:
                state["m"], state["v"] = torch.zeros_like(p), torch.zeros_like(p)
            state["m"] = 0.9 * state["m"] + 0.1 * p.grad
            state["v"] = 0.99 * state["v"] + 0.01 * p.grad.square()
            update = state["m"] / (state["v"].sqrt() + 1e-6) + 0.01 * p
            weight_norm, update_norm = p.norm(), update.norm()
            trust = torch.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1.0)
            p -= group["lr"] * trust * update


class ForeachMomentum(Optimizer):
    def __init__(self, params, lr=1e-1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            velocities = [self.state[p].setdefault("velocity", torch.zeros_like(p)) for p in params]
            torch._foreach_mul_(velocities, 0.9)
            torch._foreach_add_(velocities, [p.grad for p in params])
            torch._foreach_add_(params, velocities, alpha=-group["lr"])


class GlobalTrust(Optimizer):
    """Couples its parameters: every update needs every gradient."""

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        pairs = [(group, p) for group, p, _ in with_gradients(self)]
        trust = sum(p.square().sum() for _, p in pairs).sqrt() / sum(p.grad.square().sum() for _, p in pairs).sqrt()
        for group, p in pairs:
            p -= group["lr"] * trust * p.grad


class Branching(Optimizer):
    """Branches on a tensor, so it cannot be one graph."""

    def __init__(self, params, lr=1e-1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None and p.grad.norm() > 0.05:
                    p.sub_(p.grad, alpha=group["lr"])


class Remembering(Momentum):
    """Goes on using the tensors that it replaces, so they cannot be overwritten."""

    def step(self):
        for _, p, state in with_gradients(self):
            state["previous"] = state.get("velocity", torch.zeros_like(p))
            old = p.data
            state["velocity"] = 0.9 * state["previous"] + p.grad
            p.data = p.data - 0.1 * state["velocity"]
            state["moved"] = p.data - old


class Averaging(Optimizer):
    """Does its Python arithmetic through `math`, `min` and a handler, and hands the results to ops on `.data`."""

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr, "count": 0, "mass": 0.0})

    def step(self):
        for group in self.param_groups:
            count = group["count"] = group["count"] + 1
            rate = group["lr"] * min(1, (count - 1) / 3)
            group["mass"] += rate * math.log1p(count)
            try:
                share = rate * math.log1p(count) / group["mass"]
            except ZeroDivisionError:
                share = 0.0
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["square"], state["average"] = torch.zeros_like(p), p.detach().clone()
                state["square"] = 0.99 * state["square"] + 0.01 * p.grad * p.grad
                p.data.mul_(1 - 0.1 * rate)
                p.data -= rate * p.grad / ((state["square"] / (1 - math.pow(0.99, count))).sqrt() + 1e-6)
                state["average"].lerp_(p.data, share)


class Distance(Optimizer):
    """Finds its own rate: it reads two numbers from each weight, branches on their sums, and only then updates."""

    def __init__(self, params, lr=1.0):
        super().__init__(params, {"lr": lr, "distance": 1e-3})

    @torch.no_grad()
    def step(self, closure=None):
        loss = torch.enable_grad()(closure)() if closure else None
        progress = size = 0.0
        for _, p, state in with_gradients(self):
            if not state:
                state["start"], state["square"] = p.clone(), torch.zeros_like(p)
            state["square"].mul_(0.9).add_(0.1 * p.grad * p.grad)
            progress += (p.grad * (state["start"] - p) / (state["square"].sqrt() + 1e-6)).sum().item()
            size += p.grad.abs().sum().item()
        for group in self.param_groups:
            if size > 0:
                group["distance"] = min(max(group["distance"], progress / size), 2 * group["distance"])
        for group, p, state in with_gradients(self):
            p -= group["lr"] * group["distance"] * p.grad / (state["square"].sqrt() + 1e-6)
        return loss


HAND_WRITTEN = [TextbookAdamW, InPlaceAdam, Momentum, RMSprop, Lion, Lamb, ForeachMomentum, GlobalTrust, Averaging]
