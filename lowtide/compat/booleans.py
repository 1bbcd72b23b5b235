"""Stores of boolean vectors in a CPU's generated kernels.

torch converts a mask to booleans lane by lane, which takes several times as long as the rest of a ReLU. Its conversion
from floats to bytes is vectorised, and gives the same zeros and ones.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from lowtide.compat.threads import wrapped_in_this_thread
from lowtide.errors import ChangedTextError


def storing_masks_as_bytes() -> AbstractContextManager[None]:
    """For the kernels that this thread generates."""
    from torch._inductor.codegen.cpp import CppVecKernel

    return wrapped_in_this_thread(CppVecKernel, "_get_store_line", _store)


def _store(usual: Callable[..., Any], kernel: Any, value: Any, var: str, index: Any, dtype: Any, **more: Any) -> Any:
    code = usual(kernel, value, var, index, dtype, **more)
    is_one_mask = dtype is getattr(value, "dtype", None) is torch.bool and kernel._get_num_vectors(torch.float32) == 1
    line, start = code.getvalue().strip(), f"{value}.store({var} + "
    if is_one_mask and ".store(" not in line:
        raise ChangedTextError("a mask's store", line)
    if is_one_mask and line.startswith(start):  # a strided store goes through a buffer, and stays as it is
        ones = f"{value}.template cast<float,1>().template to<float,1>()"
        code.clear()
        code.writeline(f"at::vec::convert<uint8_t>({ones}).store((uint8_t*){var} + {line.removeprefix(start)}")
    return code
