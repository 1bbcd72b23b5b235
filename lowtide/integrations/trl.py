"""TRL's trainers run their own head after the backbone, in tiles of up to 4,096 tokens by 32,768 words."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from trl.kernels import ChunkedLogProbFunction
from trl.trainer import utils

from lowtide.capture.described import describe_function
from lowtide.patching import declare
from lowtide.remarks import Rewrite, note_rewrite
from lowtide.runtime.steps import latest_step, note_weights

# Narrower tiles would be bound by the time of Python on a CPU, and of launches on a GPU.
_FEWEST_WORDS_ON_A_CPU, _FEWEST_WORDS = 512, 4096
_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def narrow_head(hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, temperature: float, *rest: Any) -> Any:
    """A tile is about as wide as the hidden states. Dividing the words, not the tokens, reads the weight only once."""
    words, *options = rest
    if torch.compiler.is_compiling() or _follows_a_graph():
        words = min(words, max(hidden.shape[1], _FEWEST_WORDS_ON_A_CPU if hidden.is_cpu else _FEWEST_WORDS))
    if not torch.compiler.is_compiling() and words < min(rest[0], len(weight)):
        note_weights([weight])
        note_rewrite(Rewrite("shard", f"TRL's head runs in tiles of {words:,} words", "trl/trainer/utils.py"))
    return ChunkedLogProbFunction.apply(hidden, weight, bias, targets, temperature, words, *options)


def _follows_a_graph() -> bool:
    """A model that was not given to lowtide keeps TRL's own tiles."""
    step = latest_step()
    return step is not None and not step.has_backward and any(x.program.options.allows("shard") for x in step.runs)


def _results(hidden: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    *_, wanted, _, score_ids = arguments
    new = partial(hidden.new_empty, hidden.shape[:1], dtype=torch.float32)
    statistics = [new(dtype=torch.bool) if name == "is_top1" else new() for name in _STATISTICS]
    scores = None if score_ids is None else hidden.new_empty(score_ids.shape, dtype=torch.float32)
    return new(), *(x if name in wanted else None for name, x in zip(_STATISTICS, statistics, strict=True)), scores


def _tile_bytes(hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, temperature: float, *rest: Any) -> int:
    """Without Triton, a tile has up to eight float32 temporaries."""
    return len(hidden) * min(rest[0], len(weight)) * (32 if hidden.is_cpu else 4)


describe_function(
    ChunkedLogProbFunction,
    split="n_, __, _, n, _, _, _, _, _, n_, n_ -> n, n, n, n, n, n_",
    results=_results,
    flops=lambda hidden, weight, *_: 2 * len(hidden) * weight.numel(),
    scratch=_tile_bytes,
)
_head = partial(mock.patch.object, utils, "_ChunkedLogProbFunction", SimpleNamespace(apply=narrow_head))
declare("trl.trainer.utils._ChunkedLogProbFunction", _head)
