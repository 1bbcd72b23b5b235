"""A generated training program as data, and as the Python source that a user would have written."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

from tools.fuzz.steps import FORWARD, OPTIMIZERS, SCHEDULES

# How the mini-batches' losses become one. The last three are not plain sums, and must not be streamed as such.
TOTALS = {
    "first": "losses[0]",
    "sum": "sum(losses)",
    "mean": "sum(losses) / len(losses)",
    "stack": "torch.stack(losses).mean()",
    "cat": "torch.cat([loss.reshape(1) for loss in losses]).sum()",
    "weighted": "sum((index - 0.5) * loss for index, loss in enumerate(losses))",
    "late divisor": "sum(losses) / sum(batch[0].abs().sum() + 1 for batch in batches).detach()",
    "squared": "sum(losses).square()",
    "product": "losses[0] * losses[-1] + sum(losses)",
    "logsumexp": "torch.stack(losses).logsumexp(0)",
}

# What follows the forward pass. The first four leave the backward to the caller, and compile the model alone.
STEPS = {
    "outside": "(-0.37 * loss).backward()",
    "scaled in place": "loss /= 4\nloss.backward()",
    "twice": "loss.backward(retain_graph=True)\n(3 * loss).backward()",
    "through outputs": "(loss + sum(output.sin().sum() for output in outputs)).backward()",
    "backward": "(0.37 * loss).backward()",
    "grad": "outputs += torch.autograd.grad(loss, weights, allow_unused=True)",
    "curvature": """
        gradient = torch.autograd.grad(loss, weights, create_graph=True, allow_unused=True)
        slope = loss + sum((g * w.detach().cos()).sum() for g, w in zip(gradient, weights) if g is not None)
        outputs += torch.autograd.grad(slope, weights, allow_unused=True)""",
    "by hand": """
        gradient = torch.autograd.grad(loss, weights, allow_unused=True)
        with torch.no_grad():
            for w, m, g in zip(weights, model.momenta, gradient):
                if g is not None:
                    m.mul_(0.9).add_(g.tanh())
                    w.sub_(0.1 * m)""",
}
MODEL_ALONE = tuple(STEPS)[:4]
WHOLE_STEP = "whole step"
LAYER_LOOPS = "each layer's"

_TEMPLATE = """\
import torch
import torch.nn.functional as F
from torch import nn

{sizes}
{calls}
# {dtype} on {device}; lowtide on {target} with {options}; forced parts: {parts}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{weights}
        self.momenta = [torch.zeros_like(w) for w in self.parameters() if w.requires_grad]
        self.optimizer = torch.optim.{optimizer}
        self.scheduler = torch.optim.lr_scheduler.{schedule}
        self.log, self.total, self.calls = [], 0.0, 0

    def forward(self, batches):
        losses, outputs = [], []
        for {names}, in batches:
{body}
        return {total}, outputs


def batch(N, B):
{data}
    return {names},


def step(model, batches, health):
    weights = [w for w in model.parameters() if w.requires_grad]
{step}
    return loss.detach(), [None if output is None else output.detach() for output in outputs]
"""


@dataclass(frozen=True)
class Line:
    """`name = code`, or a statement that works in place when there is no name."""

    name: str | None
    code: str

    @property
    def reads(self) -> list[str]:
        return re.findall(r"(?:self\.w|\b[xv])\d+\b", self.code)

    def __str__(self) -> str:
        return f"{self.name} = {self.code}" if self.name else self.code


@dataclass(frozen=True)
class Call:
    rows: tuple[int, ...]  # `N`, of each mini-batch
    lead: int | None = None  # `B`, if not the program's own
    fails: bool = False  # whether the step's check is to fail

    def __str__(self) -> str:
        return f"# call: N in {self.rows}, B = {self.lead or 'B'}, health = {'nan' if self.fails else 1}"


@dataclass(frozen=True)
class Program:
    weights: tuple[Line, ...]
    data: tuple[Line, ...]
    body: tuple[Line, ...]
    terms: tuple[str, ...]  # scalars, whose sum is a mini-batch's loss
    outputs: tuple[str, ...]
    total: str
    step: str
    sizes: dict[str, int]
    calls: tuple[Call, ...]
    dtype: str = "float64"
    options: dict[str, Any] = field(default_factory=dict)
    parts: int | str | None = None  # the samples in a part of the whole model, or `LAYER_LOOPS`
    device: str = "cpu"
    statements: tuple[str, ...] = ()  # of a whole step
    optimizer: str = OPTIMIZERS[0]
    schedule: str = SCHEDULES[0]

    @property
    def compiles_model(self) -> bool:
        return self.step in MODEL_ALONE

    def source(self) -> str:
        ending = [f"losses.append({' + '.join(self.terms)})", *(f"outputs.append({name})" for name in self.outputs)]
        return _TEMPLATE.format(
            sizes=f"{', '.join(self.sizes)} = {', '.join(map(str, self.sizes.values()))}",
            calls=_block(self.calls, 0),
            optimizer=self.optimizer,
            schedule=self.schedule,
            dtype=self.dtype,
            device=self.device,
            target="the model" if self.compiles_model else "step",
            options=self.options,
            parts=self.parts,
            weights=_block(self.weights, 2),
            names=", ".join(str(line.name) for line in self.data),
            body=_block([*self.body, *ending], 3),
            total=TOTALS[self.total],
            data=_block(self.data, 1),
            step=_block(self._step_statements(), 1),
        )

    def _step_statements(self) -> tuple[str, ...]:
        return self.statements if self.step == WHOLE_STEP else (FORWARD, textwrap.dedent(STEPS[self.step]).strip())


def _block(lines: Any, depth: int) -> str:
    return textwrap.indent("\n".join(map(str, lines)), "    " * depth)
