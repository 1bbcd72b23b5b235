"""Whole training steps, as statements. All but the forward pass can be left out, which is how a step is shrunk."""

from __future__ import annotations

import random
import textwrap

FORWARD = "loss, outputs = model(batches)"
CLIP = "torch.nn.utils.clip_grad_norm_(weights, 0.5)"

# A large `eps` keeps Adam from turning a gradient that is all rounding noise into a full step.
OPTIMIZERS = (
    "SGD(self.parameters(), lr=0.01)",
    "SGD(self.parameters(), lr=0.01, weight_decay=0.1)",
    "SGD(self.parameters(), lr=0.01, momentum=0.9)",
    "SGD(self.parameters(), lr=torch.tensor(0.0078125))",
    "AdamW(self.parameters(), lr=0.01, eps=0.1)",
)
SCHEDULES = (
    "ExponentialLR(self.optimizer, 0.5)",
    "LambdaLR(self.optimizer, lambda index: (index + 1) / 4)",
    "StepLR(self.optimizer, 2, 0.25)",
)

# `health` is 1, or NaN in a call that is meant to fail.
_CHECKS = (
    "assert (loss * health).isfinite(), 'not finite'",
    "torch._assert((loss * health).isfinite(), 'not finite')",
    "assert (weights[0].sum() * health).isfinite()",
)
_RECORDS = (
    "model.log.append(loss.item())",
    "model.log.append(loss.detach())",
    "model.total += loss.item()",
    "outputs += [model.optimizer.param_groups[0]['lr'] * torch.ones((), dtype=loss.dtype)]",
)
_BACKWARDS = (
    *["loss.backward()"] * 3,
    "(loss / 3).backward()",
    "loss.backward()\nmodel(batches[:1])[0].backward()",
)


def whole_step(rng: random.Random) -> tuple[str, ...]:
    def sometimes(probability: float, *choices: str) -> list[str]:
        return [rng.choice(choices)] if rng.random() < probability else []

    def insert(statements: list[str], new: list[str], earliest: int = 1) -> None:
        at = rng.randint(earliest, len(statements))
        statements[at:at] = new

    update = [*sometimes(0.35, CLIP, CLIP, CLIP, "torch.nn.utils.clip_grad_value_(weights, 0.1)")]
    update += ["model.optimizer.step()", *sometimes(0.4, "model.scheduler.step()")]
    statements = [FORWARD, rng.choice(_BACKWARDS)]
    clear = "model.optimizer.zero_grad()"
    if rng.random() < 0.12:  # accumulation over calls
        statements += ["model.calls += 1", _under("if model.calls % 2 == 0:", [*update, clear])]
    elif rng.random() < 0.6:
        statements += [*update, clear]
    else:
        statements += update
        statements.insert(rng.randrange(2), clear)
    forward = statements.index(FORWARD) + 1
    insert(statements, sometimes(0.4, *_CHECKS), forward)
    insert(statements, sometimes(0.4, *_RECORDS), forward)
    if rng.random() < 0.15:
        handler = rng.choice(("except AssertionError:", "finally:"))
        statements[forward:] = [f"{_under('try:', statements[forward:])}\n{_under(handler, ['model.total += 1'])}"]
    return tuple(statements)


def _under(header: str, statements: list[str]) -> str:
    return "\n".join([header, *(textwrap.indent(statement, "    ") for statement in statements)])
