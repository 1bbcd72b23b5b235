"""tensorly, which neuraloperator is built on, can send `einsum` through opt_einsum, where Dynamo ends the graph."""

from __future__ import annotations

from typing import Any

import tensorly
import torch


def _einsum(equation: str, *args: Any) -> torch.Tensor:
    return torch.einsum(equation, *args)


_registered = tensorly.backend.current_backend().einsum
if tensorly.get_backend() == "pytorch" and _registered.__module__ == "tensorly.plugins":
    torch.compiler.substitute_in_graph(_registered)(_einsum)
