"""Reading a call of a fused attention kernel, forward or backward."""

from __future__ import annotations

from lowtide.graph.ir import Op
from lowtide.graph.ops import Family, info


def mask_name(op: Op) -> str | None:
    """The argument that holds its additive mask, if that alone hides keys, and is neither trained nor dropped from."""
    if info(op).family is not Family.ATTENTION or not info(op).split or op.is_random or op.named["is_causal"]:
        return None
    name = next((name for name in ("attn_mask", "attn_bias") if op.named.get(name) is not None), None)
    is_trained = op.named.get("grad_input_mask", [False])[-1]
    return name if name and op.named[name].rank >= 2 and not is_trained else None
