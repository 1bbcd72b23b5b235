"""Mends a leak in Dynamo, for every caller: what one trace leaves behind would corrupt ours.

Its `None`, `True` and `False` are each one object for the whole process, yet reading a tensor's `.grad` or
`.requires_grad` notes on the result where it came from. Any later use of that constant is then read from that tensor.
"""

from __future__ import annotations

from typing import Any

from torch._dynamo.variables import ConstantVariable, TensorVariable

_METHOD = "var_getattr" if "var_getattr" in vars(TensorVariable) else "tp_getattro_impl"
_read_attribute = getattr(TensorVariable, _METHOD)


def _read_without_a_mark(*args: Any, **kwargs: Any) -> Any:
    try:
        return _read_attribute(*args, **kwargs)
    finally:
        for value in (None, True, False):
            ConstantVariable.create(value).source = None


def install() -> None:
    setattr(TensorVariable, _METHOD, _read_without_a_mark)
