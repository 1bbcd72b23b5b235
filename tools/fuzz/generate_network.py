"""Random networks. Every layer but the head keeps its input's shape, so any of them may follow any other."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import TypeVar

from tools.fuzz.network import FORMS, FORWARD, TARGETS, Layer, Network

T = TypeVar("T")


def _modules(*constructors: str) -> list[Layer]:
    return [Layer(f"nn.{each}") for each in constructors]


def _calls(*expressions: str) -> list[Layer]:
    return [Layer(None, each) for each in expressions]


_POINTWISE = _modules("ReLU()", "GELU()", "Tanh()", "PReLU()", "RReLU()", "Dropout(0.3)", "AlphaDropout(0.2)")
# These are light enough to follow a head. Most of the norms have running statistics.
_NORMS = {
    "rows": _modules(*["BatchNorm1d(W)"] * 2, "BatchNorm1d(W, momentum=None)", "LayerNorm(W)", "LogSoftmax(-1)"),
    "sequence": [
        *_modules("LayerNorm(W)", "RMSNorm(W, 1e-5)", "Softmax(-1)", "Dropout1d(0.3)"),
        Layer("nn.BatchNorm1d(W)", "M(x.transpose(1, 2)).transpose(1, 2)"),
        Layer("nn.InstanceNorm1d(W, track_running_stats=True)", "M(x.transpose(1, 2)).transpose(1, 2)"),
    ],
    "image": _modules(
        *["BatchNorm2d(W)"] * 2, "InstanceNorm2d(W, track_running_stats=True)", "GroupNorm(2, W)", "Dropout2d(0.3)"
    ),
}
_LINEAR = _modules("Linear(W, W)", "utils.spectral_norm(nn.Linear(W, W))")
_LINEAR += _modules(*(f"utils.parametrizations.{name}(nn.Linear(W, W))" for name in ("spectral_norm", "weight_norm")))
_HEAVY = {
    "rows": [*_LINEAR, Layer("nn.GRUCell(W, W)"), Layer("nn.Bilinear(W, W, W)", "M(x, x.tanh())")],
    "sequence": [
        *_LINEAR,
        Layer("nn.LSTM(W, W, batch_first=True)", "M(x)[0]"),
        Layer("nn.MultiheadAttention(W, 2, dropout=0.2, batch_first=True)", "M(x, x, x)[0]"),
        Layer("nn.TransformerEncoderLayer(W, 2, 16, batch_first=True)"),
        Layer("nn.Conv1d(W, W, 3, padding=1)", "M(x.transpose(1, 2)).transpose(1, 2)"),
    ],
    "image": _modules(
        "Conv2d(W, W, 3, padding=1)",
        "Conv2d(W, W, 3, padding=1, groups=2, padding_mode='reflect')",
        "ConvTranspose2d(W, W, 3, padding=1)",
        "AvgPool2d(3, 1, 1)",
        "LocalResponseNorm(2)",
    ),
}
_VIEWS = _calls("x[1:]", "torch.stack([x, -x], -1)[..., 0]", "x.transpose(0, 1).contiguous().transpose(0, 1)")
_DRAWS = _calls(
    "x * random.uniform(0.5, 1.5)",
    "x.sin() if random.random() < 0.5 else x",
    "x * float(np.random.uniform(0.5, 1.5))",
    "x + torch.from_numpy(np.random.randn(x.shape[-1])).to(x)",
    "x * torch.tensor(np.random.rand(x.shape[-1]) > 0.2, device=x.device)",
    "x.roll(int(np.random.randint(3)), 0)",
)
_HEADS = {
    "rows": _modules("Linear(C, V)", "Linear(C, V, bias=False)"),
    "sequence": _modules("Linear(C, V)", "Linear(C, V, bias=False)"),
    "image": _modules("Conv2d(C, V, 1)", "Conv2d(C, V, 3, padding=1, bias=False)"),
}
_DATA = (
    *["like(torch.randn(S))"] * 2,
    "like(torch.randn(S)).requires_grad_()",
    "like(torch.randn(*S, 2))[..., 1]",
    "like(torch.randn(2 * B + 1, *S[1:]))[1::2]",
    "like(torch.randn(S)).transpose(0, 1).contiguous().transpose(0, 1)",
    "like(torch.randn(S)).movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()",
)

# What follows are statements of the step. Each may raise, if it does so in eager.
_BEFORE_FORWARD = (
    "model.train(len(seen) == 0)",
    "model.zero_grad()",
    "if seen:\n    list(model.children())[-1].register_forward_hook(lambda module, inputs, output: output * 0.5)",
    "if seen:\n    next(model.children()).register_forward_pre_hook(lambda module, inputs: seen.append('hooked'))",
    "if seen:\n    next(model.parameters()).requires_grad_(False)",
    "with torch.no_grad():\n    seen.append(call(x)[0])",
    "with torch.inference_mode():\n    seen.append(call(x)[0].clone())",
)
_LOSSES = (
    *["F.cross_entropy(rows(out), labels(out))"] * 3,
    "F.cross_entropy(rows(out)[:-1], labels(out)[1:], label_smoothing=0.1) + hidden.square().mean()",
    "F.cross_entropy(rows(out)[labels(out) > 2], labels(out)[labels(out) > 2])",
    "(F.cross_entropy(rows(out), labels(out), reduction='none') * torch.rand_like(rows(hidden)[:, 0])).mean()",
    "F.kl_div(rows(out).log_softmax(-1), rows(call(-x)[0]).softmax(-1), reduction='batchmean')",
    "F.mse_loss(F.dropout(out, 0.2), torch.ones_like(out))",
    "F.binary_cross_entropy_with_logits(out, (out > 0).to(out.dtype))",
    "out.square().mean() + torch.autograd.grad(out.sin().mean(), next(model.parameters()), create_graph=True)[0].sum()",
    "hidden.sin().mean()",
)
_BEFORE_BACKWARD = (
    "hidden.retain_grad()",
    "out.retain_grad()",
    "hidden.register_hook(lambda gradient: -2 * gradient)",
    "out.register_hook(lambda gradient: seen.append(gradient.sum(0)))",
    "out /= 2",
    "out[0] = 0",
)
_BACKWARDS = (
    *["loss.backward()"] * 4,
    "loss.backward(retain_graph=True)\n(2 * loss).backward()",
    "seen.append(torch.autograd.grad(loss, hidden, retain_graph=True))\nloss.backward()",
)
_READINGS = (
    "seen.append(out)",
    "seen.append(out.detach())",
    "seen.append(out.detach()[-1].softmax(-1))",
    "seen.append([hidden, out.sum(0)])",
    "seen.append((rows(out).logsumexp(-1) > 1).sum().item())",
    "seen.append(rows(out).topk(3).values.mean(0))",
    "seen.append(torch.tensor([out.detach().mean(), out.detach().amax()]))",
    "seen.append(torch.from_numpy(out.detach().cpu().numpy().mean(0)))",
    "seen.append(torch.tensor_split(out.detach().mean(0), 2))",
    "seen.append(torch.multinomial(torch.rand_like(rows(out)[0]) + 1, 2))",
    "seen.append([out.requires_grad, out.is_leaf, out.is_contiguous(), tuple(out.shape)])",
    "seen.append(out.tanh().view(-1)[:5])",
    "seen.append(out.movedim(1, -1).tanh().view(-1)[:5])",
    "F.cross_entropy(rows(out), labels(out) + V)",
    "seen.append([np.random.rand(), random.random()])",
)
_AFTER_BACKWARD = (
    "torch.optim.SGD(model.parameters(), lr=0.05).step()",
    "with torch.no_grad():\n    list(model.parameters())[-1].mul_(0.5)",
    "for weight in model.parameters():\n    weight.data.add_(0.125)",
    "model.load_state_dict({name: each // 2 for name, each in model.state_dict().items() if 'head' in name}, False)",
    "with torch.no_grad():\n    x.mul_(0.5)",
)


def generate_network(rng: random.Random, executor: str) -> Network:
    def some(choices: Sequence[T], *counts: int) -> list[T]:
        return rng.choices(choices, k=rng.choice(counts))

    form, target = rng.choice(list(FORMS)), rng.choices(TARGETS, (5, 2, 2, 1))[0]
    light = [*_POINTWISE, *_NORMS[form] * 2]
    body = [*some(_HEAVY[form], 1), *some(light, 0, 1, 2), *some(_VIEWS, 0, 0, 1)]
    if target != "script":
        body += some(_DRAWS, 0, 0, 1)
        body = [_scripted(layer) if layer.module and rng.random() < 0.1 else layer for layer in body]
    rng.shuffle(body)
    statements = [*some(_BEFORE_FORWARD, 0, 0, 1), FORWARD, *some(_READINGS, 0, 1, 2)]
    if rng.random() < 0.8:
        watchers = some(_BEFORE_BACKWARD, 0, 0, 1, 2)
        statements += [*watchers, f"loss = {rng.choice(_LOSSES)}", rng.choice(_BACKWARDS), "seen.append(loss.item())"]
        statements += [f"seen.append({each.partition('.')[0]}.grad)" for each in watchers if "retain_grad" in each]
    statements += [*some(_AFTER_BACKWARD, 0, 1), *some(_READINGS, 0, 1, 1)]
    # Large enough for a wide output to be worth recording, at the usual thresholds.
    batch = {"rows": 320, "sequence": 14, "image": 9}[form]
    return Network(
        form=form,
        data=rng.choice(_DATA),
        body=tuple(body),
        head=rng.choice(_HEADS[form]) if rng.random() < 0.8 else None,
        tail=tuple(some(light, 0, 0, 1, 2)),
        statements=tuple(statements),
        narrow=rng.choice((4, 8)),
        wide=rng.choice((48, 1030, 1030, 1030)),
        batches=rng.choice([(batch,), *[(batch, batch)] * 3, (batch, batch + 3)]),
        target=target,
        dtype=rng.choice(("float64", "float64", "float64", "float32")),
        options={"executor": executor} | rng.choice(({}, {"budget": "min"}, {"budget": "min"}, {"shard_size": 50})),
    )


def _scripted(layer: Layer) -> Layer:
    return layer._replace(module=f"torch.jit.script({layer.module})")
