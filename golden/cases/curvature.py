"""A Hessian-free optimizer that takes its own products, from a list of losses and outputs."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.nn.utils import parameters_to_vector

from golden.case import Workload, case

WIDTH, CLASSES, ROWS, COUNT, DAMPING = 16, 1201, 250, 6, 0.5


def gauss_newton_product(loss, output, weights, vector):
    """Only backwards: Jᵀu is linear in u, so its own backward gives Jv."""
    probe = torch.zeros_like(output).requires_grad_()
    pulled = parameters_to_vector(grad(output, weights, probe, create_graph=True))
    (change,) = grad(pulled, probe, vector)
    (curved,) = grad(grad(loss, output, create_graph=True), output, change, retain_graph=True)
    return parameters_to_vector(grad(output, weights, curved, retain_graph=True))


@case(at_most=2 / 3, is_predicted=False)
def hessian_free_step_from_lists(scale):
    """The list crosses a branch on the loss, and conjugate gradients branch again inside their loop."""
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, CLASSES))
    weights = list(model.parameters())

    def step(batches):
        outputs = [model(x) for x, _ in batches]
        losses = [F.cross_entropy(output, y) for output, (_, y) in zip(outputs, batches, strict=True)]
        total = sum(loss.detach() for loss in losses)
        residual = -sum(parameters_to_vector(grad(loss, weights, retain_graph=True)) for loss in losses)
        if not total.isfinite().item():
            return total
        update, direction = torch.zeros_like(residual), residual
        for _ in range(2):
            if (before := residual @ residual) < 1e-12:
                break
            product = DAMPING * direction
            for loss, output in zip(losses, outputs, strict=True):
                product = product + gauss_newton_product(loss, output, weights, direction)
            length = before / (direction @ product)
            update, residual = update + length * direction, residual - length * product
            direction = residual + (residual @ residual / before) * direction
        with torch.no_grad():
            for weight, part in zip(weights, update.split([weight.numel() for weight in weights]), strict=True):
                weight += 0.1 * part.view_as(weight)
        return total

    batches = [(torch.randn(ROWS * scale, WIDTH), torch.randint(CLASSES, (ROWS * scale,))) for _ in range(COUNT)]
    return Workload(model, (batches,), step=step)
