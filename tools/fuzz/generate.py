"""Random programs. Each line is run as it is written, so shapes are known and a line that torch rejects is dropped."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.fuzz.program import LAYER_LOOPS, STEPS, TOTALS, WHOLE_STEP, Call, Line, Program
from tools.fuzz.stacks import stack
from tools.fuzz.steps import CLIP, OPTIMIZERS, SCHEDULES, whole_step

# Lines are tried at prime sizes, so that any size tells which symbols it is made of.
_PRIMES = {"N": 13, "B": 3, "D": 5, "H": 7, "V": 11}
_SYMBOLS = {
    math.prod(_PRIMES[name] for name in names): " * ".join(names)
    for count in (1, 2, 3)
    for names in itertools.combinations(_PRIMES, count)
} | {12: "N - 1", 36: "(N - 1) * B", 10: "V - 1", 22: "2 * V", 26: "2 * N"}


class Draft:
    """A program in the making, and the value of each of its names."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.changing = ("N", "B") if self.chance(0.3) else ("N",)  # the sizes that no weight may have
        self.weights: list[Line] = []
        self.data: list[Line] = []
        self.body: list[Line] = []
        self.scope: dict[str, Any] = {"torch": torch, "F": F, "nn": nn, "self": SimpleNamespace(), **_PRIMES}
        self.values: list[str] = []

    def __getitem__(self, code: str) -> Tensor:
        return eval(code, self.scope)

    def _add(self, lines: list[Line], name: str | None, code: str) -> str:
        exec(str(Line(name, code)), self.scope)
        lines.append(Line(name, code))
        return name or ""

    def let(self, code: str) -> str:
        self.values.append(self._add(self.body, f"v{len(self.body)}", code))
        return self.values[-1]

    def do(self, statement: str) -> None:
        self._add(self.body, None, statement)

    def weight(self, code: str) -> str:
        return self._add(self.weights, f"self.w{len(self.weights)}", code)

    def datum(self, code: str) -> str:
        return self._add(self.data, f"x{len(self.data)}", code)

    def tensor(self, *shape: int) -> str:
        """A new operand: data if its size depends on the rows, or else a weight, which may be tied, frozen or a sum."""
        dims = _dims(shape)
        if any(size in dims for size in self.changing):
            spellings = [f"torch.randn({dims})"] * 4 + [f"torch.randn({dims}).requires_grad_()"] * 3
            spellings += [f"torch.randn((*{dims}, 2))[..., 0]", f"torch.randn({dims}[1:]).expand({dims})"]
            return self.datum(self.one(*spellings))
        for line in self.weights:
            if "Parameter" in line.code and self[str(line.name)].shape in (shape, shape[::-1]) and self.chance(0.4):
                return f"{line.name}" if self[str(line.name)].shape == shape or len(shape) != 2 else f"{line.name}.T"
        if self.chance(0.1):  # both get the same gradient
            return f"({self._new_weight(dims)} {self.one('+', '+', '-')} {self._new_weight(dims)})"
        return self._new_weight(dims)

    def fresh(self, *shape: int) -> str:
        """A weight that is trained, and tied to no other."""
        return self.weight(f"nn.Parameter(torch.randn({_dims(shape)}) / 3)")

    def _new_weight(self, dims: str) -> str:
        frozen = ", requires_grad=False" if self.weights and self.chance(0.15) else ""
        return self.weight(f"nn.Parameter(torch.randn({dims}) / 3{frozen})")

    def labels(self, classes: int, *shape: int, ignored: bool = False) -> str:
        code = f"torch.randint({_dim(classes)}, {_dims(shape)})"
        if ignored:  # at random, or in a run long enough to cover a shard
            run = f"torch.arange({_dim(math.prod(shape))}).view({_dims(shape)}) % 16 > 6"
            code += f".masked_fill({self.one(f'torch.rand({_dims(shape)}) < 0.3', run)}, -100)"
        return self.datum(code)

    def recent(self) -> str:
        """Mostly the last value, which makes chains; sometimes an older one, which makes shared values."""
        return self.values[-1] if self.chance(0.75) else self.one(*self.values)

    def axis(self, value: str) -> int:
        return self.one(-1, self.rng.randrange(self[value].dim()))

    def one(self, *choices: Any) -> Any:
        return self.rng.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability


def _dim(size: int) -> str:
    return _SYMBOLS.get(size, str(size))


def _dims(shape: Any) -> str:
    return f"({', '.join(map(_dim, shape))}{',' * (len(shape) == 1)})"


def _broadcasts(shape: torch.Size, other: torch.Size) -> bool:
    return all(m in (n, 1) for m, n in zip(reversed(shape), reversed(other), strict=False))


def pointwise(d: Draft, a: str) -> None:
    spellings = "{}.tanh()", "{}.sigmoid()", "F.gelu({})", "F.silu({})", "F.relu({})", "-{}", "{} / 1.7", "{} + 0.3"
    spellings += "{}.square()", "{}.tanh().exp()", "({}.square() + 1).log()", "({}.square() + 1).rsqrt()", "{}.clone()"
    spellings += "3 * torch.tanh({} / 3)", "{}.clamp(-0.7, 0.9)", "F.softplus({})", "{}.abs()", "F.dropout({}, 0.3)"
    d.let(d.one(*spellings).format(a))


def broadcast(d: Draft, a: str) -> None:
    shape = [size if d.chance(0.6) else 1 for size in d[a].shape[d.rng.randrange(d[a].dim() + 1) :]]
    fitting = [name for name in d.values if _broadcasts(d[name].shape, d[a].shape)]
    b = d.one(*fitting) if d.chance(0.5) else d.tensor(*shape)
    spellings = "{a} + {b}", "{b} - {a}", "{a} * {b}", "{a} / ({b}.square() + 1)", "{a} * {b}.detach()"
    spellings += "torch.where({b} > 0.1, {a}, {b})", "{a}.masked_fill({b} < -0.1, 0.5)", "torch.add({a}, {b}, alpha=2)"
    d.let(d.one(*spellings).format(a=a, b=b))


def contract(d: Draft, a: str) -> None:
    *lead, inner = d[a].shape
    outer = _PRIMES[d.one("V", "V", "H", "D")]
    spellings: list[Callable[[], str]] = [
        lambda: f"{a} @ {d.tensor(inner, outer)}",
        lambda: f"F.linear({a}, {d.tensor(outer, inner)})",
        lambda: f"F.linear({a}, {d.tensor(outer, inner)}, {d.tensor(outer)})",
        lambda: f"torch.einsum('...i,oi->...o', {a}, {d.tensor(outer, inner)})",
        lambda: f"({a}.unsqueeze(-1) * {d.tensor(inner, outer)}).sum(-2)",
        lambda: f"({a}.unsqueeze(-2) * {d.tensor(outer, inner)}).sum(-1)",
        lambda: f"{a} @ {d.one(*(name for name in d.values if d[name].shape[-1:] == (inner,)))}.mT / 4",
    ]
    if len(lead) == 2:
        spellings += [
            lambda: f"torch.bmm({a}, {d.tensor(inner, outer)}.expand({a}.shape[0], -1, -1))",
            lambda: f"{a}.unsqueeze(2) @ {d.tensor(lead[1], inner, outer)}",
            lambda: f"{a} @ {d.tensor(lead[0], inner, outer)}",
        ]
    d.let(d.one(*spellings)())


def view(d: Draft, a: str) -> None:
    spellings = "{0}.flatten(0, -2)", "{0}.transpose(0, {1})", "{0}.mT.contiguous()", "{0}.unsqueeze({1})", "{0}[1:]"
    spellings += "{0}[..., :-1]", "{0}[:, :-1]", "{0}[::2]", "{0}.select({1}, 0)", "{0}.expand(B, *{0}.shape)"
    spellings += "{0}.mT.reshape({0}.shape)", "{0}.flip({1})", "{0}.roll(1, {1})", "{0}.chunk(2, {1})[-1]"
    spellings += "torch.cat([{0}, {0}.cos()], {1})", "torch.stack([{0}, -{0}], {1})", "F.pad({0}, (1, 0))"
    d.let(d.one(*spellings).format(a, d.axis(a)))


def reduce(d: Draft, a: str) -> None:
    name = d.one("sum", "mean", "amax", "amin", "logsumexp", "var", "norm")
    reduced = d.let(f"{a}.{name}(dim={d.axis(a)}, keepdim={d.chance(0.7)})")
    if d.chance(0.6):
        d.let(f"{a} {d.one('-', '*')} {reduced}")


def normalise(d: Draft, a: str) -> None:
    spellings = "{0}.softmax({1})", "{0}.log_softmax({1})", "{0}.cumsum({1})", "F.normalize({0}, dim={1})"
    spellings += "F.layer_norm({0}, {0}.shape[-1:])", "{0} - {0}.mean()", "{0}.sort({1}, stable=True).values"
    d.let(d.one(*spellings).format(a, d.axis(a)))


def look_up(d: Draft, a: str) -> None:
    *lead, last = d[a].shape
    if d.chance(0.5):
        d.let(f"{a}.gather(-1, {d.labels(last, *lead, 1)})")
    else:
        d.let(f"{a} + F.embedding({d.labels(_PRIMES['V'], *lead)}, {d.tensor(_PRIMES['V'], last)})")


def write_in_place(d: Draft, a: str) -> None:
    copy = d.let(f"{a} * 1.5")
    spellings = "{}.add_(0.2)", "{}.mul_(0.5)", "{}.relu_()", "{}[0] = 0.25", "{}[..., 1:].mul_(2)", "{}.mT.sub_(1)"
    d.do(d.one(*spellings).format(copy))


def update_buffer(d: Draft, a: str) -> None:
    """A running statistic, whose updates must happen once and in order."""
    running = d.weight("nn.Buffer(torch.ones(()))")
    d.do(f"{running}.mul_(0.5).add_({a}.detach().mean())")
    if d.chance(0.5):
        d.let(f"{a} + {running}")


def cross_entropy(d: Draft, a: str) -> str:
    *lead, classes = d[a].shape
    settings = d.one("", "", "", ", label_smoothing=0.1", ", reduction='sum'", ", reduction='none'")
    if d.chance(0.2):
        settings += f", weight={d.tensor(classes)}.detach().abs()"
    if d.chance(0.15):
        target = f"{d.tensor(*lead, classes)}.flatten(0, -2).softmax(-1)"
    else:
        target = f"{d.labels(classes, *lead, ignored=d.chance(0.5))}.flatten()"
    loss = d.let(f"F.cross_entropy({a}.flatten(0, -2), {target}{settings})")
    return f"({loss} * {d.tensor(*d[loss].shape)}).sum()" if d[loss].dim() else loss


def other_loss(d: Draft, a: str) -> str:
    spellings = "F.mse_loss({0}, {1})", "F.binary_cross_entropy_with_logits({0}, {1}.detach().sigmoid())"
    spellings += "F.kl_div({0}.log_softmax(-1), {1}.softmax(-1), reduction='batchmean')", "({0} * {1}).sum()"
    return d.one(*spellings).format(a, d.tensor(*d[a].shape))


def plain_reduction(d: Draft, a: str) -> str:
    spellings = "{0}.square().mean()", "{0}.sin().sum()", "{0}.logsumexp(-1).square().mean()", "{0}.max()"
    spellings += "-({0}.softmax(-1) * {0}.log_softmax(-1)).sum(-1).mean()", "{0}.logsumexp(0).mean()"
    return d.one(*spellings).format(a)


_MOVES = [pointwise] * 4 + [broadcast, contract, view] * 3 + [reduce, normalise] * 2
_MOVES += [look_up, write_in_place, update_buffer]
_LOSSES = [cross_entropy] * 3 + [other_loss, plain_reduction] * 2


def _attempt(d: Draft, move: Callable[[Draft, str], str | None], operand: str) -> str | None:
    kept = [len(lines) for lines in (d.weights, d.data, d.body, d.values)]
    try:
        result = move(d, operand)
        if result:
            d[result]
        if d[d.values[-1]].numel() < 4000 and d[d.values[-1]].dim() < 5:
            return result
    except (RuntimeError, IndexError, ValueError, TypeError):
        pass
    del d.weights[kept[0] :], d.data[kept[1] :], d.body[kept[2] :], d.values[kept[3] :]
    return None


def generate(rng: random.Random, executor: str, *, in_parts: bool = False) -> Program:
    """A program that most likely runs: one that eager rejects at its real sizes is for the caller to drop.

    One that is `in_parts` mostly has a stack of layers, and is checked with its batch divided.
    """
    d = Draft(rng)
    N, B, D, H, V = _PRIMES.values()
    lead = d.one((N,), (N,), (B, N), (N, B))
    d.let(f"{d.tensor(*lead, D)} @ {d.tensor(D, H)}")
    if in_parts and d.chance(0.7):
        stack(d, d.values[-1], V)
        d.values = [d.values[0], d.values[-1]]
    for _ in range(rng.randrange(4)):
        _attempt(d, d.one(*_MOVES), d.recent())
    if d.chance(0.8):  # a wide layer, which makes the rest worth sharding
        _attempt(d, lambda d, a: d.let(f"F.linear({a}, {d.tensor(V, d[a].shape[-1])})"), d.values[-1])
    logits = [d.values[-1]] if d.chance(0.2) else []
    for _ in range(rng.randrange(5)):
        _attempt(d, d.one(*_MOVES), d.recent())
    operands = [d.values[-1], *(d.recent() for _ in range(d.one(0, 0, 1, 2)))]
    outputs = logits or [d.one(*d.values) for _ in range(d.one(0, 0, 0, 1, 2))]
    terms = [_attempt(d, d.one(*_LOSSES), operand) or f"{operand}.sin().mean()" for operand in operands]

    step = WHOLE_STEP if d.chance(0.45) else d.one("outside", "outside", "backward", *STEPS)
    statements = whole_step(rng) if step == WHOLE_STEP else ()
    # Equal sizes now and then, since they hide a confusion of axes from every shape check.
    sizes = {"B": d.one(1, 2, 3), "D": d.one(4, 16), "H": d.one(3, 9, 16), "V": d.one(16, 23, 67, 131, 257)}
    rows = [d.one(2, 9, 16, 23, 40, 61)] * d.one(1, 1, 1, 1, 2, 2, 3, 4)
    rows = [rng.randrange(1, 50) for _ in rows] if d.chance(0.4) else rows
    options = {"executor": executor, "budget": d.one("min", "min", "min", None)}
    parts = d.one(1, 2, 3, 5, LAYER_LOOPS, LAYER_LOOPS) if in_parts else None
    if in_parts:
        sizes, rows = sizes | {"B": d.one(1, 3, 7), "V": min(sizes["V"], 67)}, rows[:2]
        options |= {"budget": "min"} | d.one({}, {"disable": ["shard"]}, {"offload": "activations"})
    elif CLIP in statements and d.chance(
        0.6
    ):  # few rows and wide weights, whose gradients are larger than their factors
        sizes, rows, options["budget"] = sizes | {"D": 48, "H": 48}, [d.one(1, 2, 3)], "min"
    elif d.chance(0.8):
        options["shard_size"] = d.one(1, 2, 3, 4, 5, 7, 8, 16)
    return Program(
        weights=tuple(d.weights),
        data=tuple(d.data),
        body=tuple(d.body),
        terms=tuple(terms),
        outputs=tuple(d.one(name, name, f"{name}.detach()", f"{name}.detach().sum(-1)") for name in outputs),
        total=d.one(*TOTALS) if len(rows) > 1 else "first",
        step=step,
        sizes=sizes,
        calls=_calls(d, tuple(rows), "\n".join(statements)),
        dtype=d.one(*["float64"] * 7, "float32", "float32", "bfloat16" if executor == "aten" else "float32"),
        options=options,
        parts=parts,
        statements=statements,
        optimizer=d.one(*OPTIMIZERS),
        schedule=d.one(*SCHEDULES),
    )


def _calls(d: Draft, rows: tuple[int, ...], step: str) -> tuple[Call, ...]:
    """Each change of shape costs a compilation, so most programs have none."""
    calls = [Call(rows)] * (2 if "model.calls" in step or d.chance(0.5) else 1)
    if d.chance(0.45 if "B" in d.changing else 0.1):
        leads = (4, 1, 5) if "B" in d.changing else (None,) * 3
        later = [Call(tuple(size + more for size in rows), lead) for more, lead in zip((3, 1, 6), leads, strict=True)]
        calls = [Call(rows), later[0], *d.one([], [], [later[2]], [later[1]], [Call((1,) * len(rows), leads[0])])]
    if "health" in step and d.chance(0.7):
        at = d.rng.randrange(len(calls))
        calls.insert(at + d.chance(0.5), replace(calls[at], fails=True))
    return tuple(calls)
