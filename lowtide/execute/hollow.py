"""A graph on tensors without data: there is nothing to compute, so only its results are made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lowtide.compat.dataless import in_mode_of
from lowtide.execute.codegen import Runnable
from lowtide.graph.ir import Graph, Value, map_leaves
from lowtide.graph.sizes import Sizes, concrete, evaluate, is_symbolic


def hollow(graph: Graph, *_: Any, **__: Any) -> Runnable:
    """Stands in for `driver.runnable`."""

    def run(inputs: list[Any], sizes: Sizes) -> Sequence[Any]:
        known = dict(zip(graph.inputs, inputs, strict=True))

        def result(leaf: Any) -> Any:
            if not isinstance(leaf, Value):
                return evaluate(leaf, sizes) if is_symbolic(leaf) else leaf
            if leaf not in known:
                known[leaf] = _unfilled(leaf, sizes)
            return known[leaf]

        with in_mode_of(inputs):
            return map_leaves(graph.outputs, result)

    return run


def _unfilled(value: Value, sizes: Sizes) -> Any:
    if value.dtype is None:  # a number that was read from a tensor
        return 1
    shape, stride = concrete(value.shape, sizes), concrete(value.stride, sizes)
    return torch.empty_strided(shape, stride, dtype=value.dtype, device=value.device)
