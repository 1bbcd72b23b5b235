"""The sympy functions that torch writes sizes with. They are not sympy's own."""

from __future__ import annotations

from typing import Any

from torch.utils._sympy import functions

FloorDiv: Any = functions.FloorDiv
Max: Any = functions.Max
Min: Any = functions.Min
PythonMod: Any = functions.PythonMod
