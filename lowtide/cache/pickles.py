"""Graphs and plans as bytes."""

from __future__ import annotations

import copyreg
import io
import pickle
import sys
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, fx

from lowtide.cache.keys import UncacheableError, fields_of
from lowtide.compat.caches import operator_named, operator_path
from lowtide.compat.schemas import HigherOrderOperator, OpOverload
from lowtide.compat.symbolic import SYMBOLIC_NUMBERS
from lowtide.graph.ir import Intrinsic


def dumps(content: Any, given: Sequence[Any] = ()) -> bytes:
    """The objects in `given` are written as their positions. `loads` takes the objects to put in their places."""
    _Pickler(file := io.BytesIO(), given).dump(content)
    return file.getvalue()


def loads(data: bytes, given: Sequence[Any] = ()) -> Any:
    return _Unpickler(io.BytesIO(data), given).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, given: Sequence[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._references = _singletons() | {id(each): position for position, each in enumerate(given)}

    def persistent_id(self, part: Any) -> Any:
        return self._references.get(id(part))

    def reducer_override(self, part: Any) -> Any:
        kind = type(part)
        if is_dataclass(kind) and kind.__module__.startswith("lowtide.") and hasattr(part, "__dict__"):
            # Only the fields. The rest of its `__dict__` is remembered answers, which are large and can be found again.
            return copyreg.__newobj__, (kind,), fields_of(part)  # type: ignore[attr-defined]
        if isinstance(part, (OpOverload, HigherOrderOperator)):
            return operator_named, (operator_path(part),)
        is_traced = isinstance(part, Tensor) and kind is not Tensor
        if is_traced or isinstance(part, (*SYMBOLIC_NUMBERS, fx.GraphModule, torch.Generator)):
            raise UncacheableError(f"a {kind.__name__} has no meaning in another process")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, given: Sequence[Any]) -> None:
        super().__init__(file)
        self._given = given

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, int):
            return self._given[reference]
        module, name = reference
        return getattr(sys.modules[module], name)


def _singletons() -> dict[int, Any]:
    """The module and name of each intrinsic that code recognises by its identity, as in `op.target is CUT`."""
    modules = [name for name in list(sys.modules) if name.startswith("lowtide.")]
    found: dict[int, Any] = {}
    for module in modules:
        for name, each in list(vars(sys.modules[module]).items()):
            # Prefer the module of its class, which another process is sure to have imported.
            if isinstance(each, Intrinsic) and (id(each) not in found or type(each).__module__ == module):
                found[id(each)] = module, name
    return found
