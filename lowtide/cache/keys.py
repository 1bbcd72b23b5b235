"""Keys: digests that are equal in every process for equal content.

Only the types listed here can be part of a key. Anything else could hide state that the key would miss.
"""

from __future__ import annotations

import hashlib
import sys
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import sympy
import torch

from lowtide.compat.caches import bytes_of, operator_text
from lowtide.compat.schemas import OWN_NAMESPACES, HigherOrderOperator, OpOverload, OpOverloadPacket
from lowtide.graph.ir import Intrinsic, Value

_PLAIN = {type(None), type(...), bool, int, float, complex, str, bytes, range}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
# The code of these changes only with a version that is in every key.
_VERSIONED_PACKAGES = {"torch", "lowtide", "builtins", "math", "_operator"}
_VERSIONED_NAMESPACES = {*OWN_NAMESPACES, "_c10d_functional"}


class UncacheableError(Exception):
    """No key can capture what something means, or no file can hold it."""


def key_of(*parts: Any) -> str:
    return hashlib.sha256(_Speller().text(parts).encode(errors="backslashreplace")).hexdigest()


def require_versioned(target: Any) -> None:
    """Refuse an operator whose backward or decomposition the user can edit while its name stays the same."""
    if isinstance(target, (OpOverload, OpOverloadPacket)):
        if operator_text(target).partition("::")[0] not in _VERSIONED_NAMESPACES:
            raise UncacheableError(f"{target} is a custom op")
    elif isinstance(target, HigherOrderOperator):
        raise UncacheableError(f"{target} runs code that is not in the graph")


class _Speller:
    def __init__(self) -> None:
        self._numbers: dict[Value, int] = {}

    def text(self, part: Any) -> str:
        kind = type(part)
        if kind in _PLAIN:
            return repr(part)
        if kind is Value and (number := self._numbers.get(part)) is not None:
            return f"%{number}"
        if kind is Value:
            self._numbers[part] = len(self._numbers)
        return f"{kind.__name__}({self._content(part)})"

    def _content(self, part: Any) -> str:
        if isinstance(part, (tuple, list)):
            return ",".join(map(self.text, part))
        if isinstance(part, dict):
            return ",".join(map(self.text, part.items()))
        if isinstance(part, (OpOverload, OpOverloadPacket, HigherOrderOperator)):
            return operator_text(part)
        if isinstance(part, (type, FunctionType, BuiltinFunctionType, MethodDescriptorType)):
            return _name_of(part)
        if is_dataclass(part):
            return self._content([type(part), *fields_of(part).values()])
        if isinstance(part, Intrinsic):
            return self._content([type(part), vars(part)])
        if isinstance(part, sympy.Basic):
            return _formula(part)
        if isinstance(part, (set, frozenset)):
            return ",".join(sorted(map(self.text, part)))
        if isinstance(part, slice):
            return self._content([part.start, part.stop, part.step])
        if isinstance(part, Enum):
            return self._content([type(part), part.name])
        if type(part) is torch.Tensor:
            digest = hashlib.sha256(bytes_of(part)).hexdigest()
            return self._content([part.dtype, part.device, part.shape, part.stride(), digest])
        raise UncacheableError(f"a {type(part).__qualname__} cannot be part of a key")


def fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


_formula = lru_cache(maxsize=4096, typed=True)(sympy.srepr)


@lru_cache(maxsize=1024)
def _name_of(code: Any) -> str:
    module = getattr(code, "__objclass__", code).__module__ or ""
    packages = [module]
    if isinstance(code, FunctionType):
        # A wrapper may carry another function's name, and a closure shares its name with others.
        is_named = getattr(sys.modules.get(module), code.__name__, None) is code
        packages.append(code.__globals__.get("__name__", "") if is_named else "")
    if any(package.partition(".")[0] not in _VERSIONED_PACKAGES for package in packages):
        raise UncacheableError(f"{module}.{code.__qualname__} can change without changing its name")
    return f"{module}.{code.__qualname__}.{code.__name__}"
