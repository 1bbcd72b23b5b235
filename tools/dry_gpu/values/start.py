"""Switching real values on for the whole process."""

from __future__ import annotations

import atexit
import sys
from contextlib import ExitStack

from tools.dry_gpu.state import copying_up_to
from tools.dry_gpu.values.calls import Computing, replace_kernels
from tools.dry_gpu.values.interpreter import complete_interpreter


def compute_from_now_on() -> None:
    replace_kernels()
    complete_interpreter()
    stack = ExitStack()
    stack.enter_context(Computing())
    stack.enter_context(copying_up_to(sys.maxsize))
    atexit.register(stack.close)
