"""Flash, memory-efficient and cuDNN attention, forward and backward, from their formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tools.dry_gpu.values.host import CPU, on_host, seeded, widened

aten = torch.ops.aten


def attention(named: dict[str, Any], results: Sequence[Any], seed: int | None) -> list[Tensor]:
    """The contents of the first few `results` of a call with the arguments `named`."""
    gradient = named.get("grad_out", named.get("grad_out_"))
    dropout = named.get("dropout_p", 0.0)
    if dropout:  # forward hands backward its seed
        holder = results[2 if len(results) == 4 else 6] if gradient is None else named["philox_seed"]
        cell = on_host(holder).view(-1).view(torch.int64)[0]
        seed = int(cell.fill_(seed) if gradient is None else cell)

    query, key, value = (widened(named[name]) for name in ("query", "key", "value"))
    groups = query.shape[1] // key.shape[1]
    key, value = (each.repeat_interleave(groups, 1) for each in (key, value))
    scale = named.get("scale") or query.shape[-1] ** -0.5
    scores = scale * query @ key.mT
    if named.get("attn_bias") is not None:
        scores = scores + widened(named["attn_bias"])
    if named.get("is_causal"):
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    weights = aten._safe_softmax(scores, -1)
    with seeded(seed or 0):
        kept = torch.empty(weights.shape, device=CPU).bernoulli_(1 - dropout) / (1 - dropout)
    if gradient is None:
        return [(weights * kept) @ value]

    gradient = widened(gradient)
    of_weights = gradient @ value.mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    of_key, of_value = scale * of_scores.mT @ query, (weights * kept).mT @ gradient
    return [scale * of_scores @ key, *(x.unflatten(1, (-1, groups)).sum(2) for x in (of_key, of_value)), of_scores]
