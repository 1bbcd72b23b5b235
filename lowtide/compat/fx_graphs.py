"""The private names needed to take in a user's FX graph, and to give one back that is called in the same way."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.functional_utils import from_fun, has_data_mutation, has_metadata_mutation, to_fun
from torch._subclasses.functional_tensor import FunctionalTensorMode


def functionalized(function: Callable[..., Sequence[Any]]) -> Callable[..., list[Any]]:
    """To be traced: `function` with no writes in place, but for a last `copy_` into each input that it changes."""

    def run(*inputs: Any) -> list[Any]:
        functionalize = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
        with torch._C._ExcludeDispatchKeyGuard(functionalize), FunctionalTensorMode():
            wrapped = list(map(to_fun, inputs))
            results = function(*wrapped)
            tensors = [(x, inner) for x, inner in zip(inputs, wrapped, strict=True) if isinstance(x, Tensor)]
            if any(has_metadata_mutation(inner, x, check_only_storage_mutation=False) for x, inner in tensors):
                raise NotImplementedError("it changes the shape or the storage of an input")
            changed: list[tuple[Tensor, Any]] = [
                (x, from_fun(inner)) for x, inner in tensors if has_data_mutation(inner)
            ]
            given = {id(inner): x for x, inner in tensors}
            results = [given[id(result)] if id(result) in given else from_fun(result) for result in results]
        for tensor, contents in changed:
            tensor.copy_(contents)
        return results

    return run


def take_signature(graph: fx.Graph, source: fx.Graph) -> None:
    """Make `graph` flatten its arguments, and nest its results, as `source` does."""
    graph.set_codegen(copy.copy(source._codegen))
