"""A program of torch.nn's own modules, and of the code that a user runs after calling it: as data, and as source."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

FORWARD = "out, hidden = call(x)"
# How the model is handed to lowtide.
TARGETS = ("module", "function", "script", "backend")

_TEMPLATE = """\
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

C, V = {narrow}, {wide}
# calls with B in {batches}; {dtype} on {device}; lowtide on the {target} with {options}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{modules}

    def forward(self, x):
{body}
        return x, hidden


def batch(B, like):
    return {data}


def rows(tensor):
    return tensor.movedim({features}, -1).flatten(0, -2)


def labels(tensor):
    return torch.arange(len(rows(tensor)), device=tensor.device) * 7 % tensor.shape[{features}]


def step(model, call, x, seen, noting_errors):
{step}
"""


class Form(NamedTuple):
    """A kind of input: its dimensions after the batch's, and the one that has the features."""

    dims: str
    features: int


FORMS = {"rows": Form("C,", -1), "sequence": Form("24, C", -1), "image": Form("C, 6, 6", 1)}


class Layer(NamedTuple):
    """`x = call`, in which `M` is the module, if there is one. In `module`, `W` is the number of features."""

    module: str | None
    call: str = "M(x)"


@dataclass(frozen=True)
class Network:
    """`tail` follows the head, if there is one. `data` makes the input, of the shape `S`, by calling `like`."""

    form: str
    data: str
    body: tuple[Layer, ...]
    head: Layer | None
    tail: tuple[Layer, ...]
    statements: tuple[str, ...]
    narrow: int
    wide: int
    batches: tuple[int, ...]
    target: str
    dtype: str
    options: dict[str, Any]
    device: str = "cpu"

    step = "torch.nn"

    def source(self) -> str:
        form = FORMS[self.form]
        named = [(f"self.body{at}", layer, "C") for at, layer in enumerate(self.body)]
        named += [("self.head", self.head, "C")] if self.head else []
        named += [(f"self.tail{at}", layer, "V" if self.head else "C") for at, layer in enumerate(self.tail)]
        modules = [f"{name} = {layer.module.replace('W', width)}" for name, layer, width in named if layer.module]
        body = [f"x = {layer.call.replace('M(', f'{name}(')}" for name, layer, _ in named]
        body.insert(len(self.body), "hidden = x")
        step = [x if x == FORWARD else f"with noting_errors():\n{_block([x], 1)}" for x in self.statements]
        return _TEMPLATE.format(
            **{name: getattr(self, name) for name in ("narrow", "wide", "batches", "dtype", "device", "target")},
            options=self.options,
            modules=_block(modules, 2),
            body=_block(body, 2),
            data=self.data.replace("S", f"(B, {form.dims})"),
            features=form.features,
            step=_block(step, 1),
        )


def _block(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)
