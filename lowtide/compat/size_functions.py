"""The functions that torch writes symbolic sizes with, which are not sympy's own, and the way to ask for one."""

from __future__ import annotations

from typing import Any

from torch._dynamo import maybe_mark_dynamic
from torch.utils._sympy import functions

FloorDiv: Any = functions.FloorDiv
Max: Any = functions.Max
Min: Any = functions.Min
PythonMod: Any = functions.PythonMod

mark_symbolic = maybe_mark_dynamic
