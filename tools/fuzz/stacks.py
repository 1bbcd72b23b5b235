"""Random stacks of equal layers, for the passes that fold layers and divide a batch."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tools.fuzz.generate import Draft

_NORMS = ["{0}", "F.layer_norm({0}, {0}.shape[-1:])", "{0} * ({0}.square().mean(-1, keepdim=True) + 1).rsqrt()"] * 3
_NORMS += ["{0} - {0}.mean(0)"]  # it couples the samples, as batch norm does
_ACTIVATIONS = ["F.gelu({0})", "{0}.tanh()", "F.silu({0}) * {0}.cos()", "F.dropout({0}.sin(), 0.3)", "{0}.softmax(-1)"]
_ACTIVATIONS += ["{0} - {0}.amax(-1, keepdim=True)", "{0}.sin() + 0.1 * torch.randn_like({0})"]
_LATER = "torch.arange({0}.shape[1], device={0}.device)[:, None] >= torch.arange({0}.shape[1], device={0}.device)"
_MASKS = [
    "is_causal=True",
    "None",
    _LATER,
    f"({_LATER}) & {{1}}[:, None, None]",
    f"({_LATER}).mT | {{1}}[:, None, None]",
]


def stack(d: Draft, a: str, wide: int) -> None:
    """Every layer makes the same choices, with weights of its own."""
    depth, seed, outer = d.one(2, 3, 6, 7), d.rng.random(), d.rng
    present = d.labels(3, *d[a].shape[:2]) if d[a].dim() == 3 else None
    for _ in range(depth):
        d.rng = random.Random(seed)
        a = _layer(d, a, wide, present and f"({present} > 0)")
    d.rng = outer


def _layer(d: Draft, a: str, wide: int, present: str | None) -> str:
    width = d[a].shape[-1]
    if present and d.chance(0.6):
        heads = d.let(f"F.linear({d.one(*_NORMS).format(a)}, {d.fresh(width, width)}).unsqueeze(1)")
        mask = d.one(*_MASKS).format(a, present)
        a = d.let(f"{a} + F.scaled_dot_product_attention({heads}, {heads}.cos(), {heads}.tanh(), {mask}).squeeze(1)")
    elif present and d.chance(0.5):
        a = d.let(f"{a} + F.conv1d({a}.mT, {d.fresh(width, width, 2)} / 4, padding=1)[..., 1:].mT.tanh()")
    hidden = d.let(f"F.linear({d.one(*_NORMS).format(a)}, {d.fresh(wide, width)}, {d.fresh(wide)})")
    hidden = d.let(d.one(*_ACTIVATIONS).format(hidden))
    return d.let(f"{a} + F.linear({hidden}, {d.fresh(width, wide)}).tanh() / 2")
