"""Before its first kernel for a CPU, Inductor probes the vector instructions and precompiles a header.

With empty caches that takes ten seconds or more, all in other processes, so it can pass while lowtide plans.
"""

from __future__ import annotations

import contextvars
import os
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

_SOURCE = (
    '#include <torch/csrc/inductor/cpp_prefix.h>\nextern "C" void kernel(float*) { at::vec::Vectorized<float>(); }'
)

_begun: dict[int, Future[object]] = {}  # by process, since a forked child would wait for ever for its parent's


def warm_up_cpp() -> None:
    from torch._inductor.async_compile import AsyncCompile, get_compile_threads
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    if os.getpid() not in _begun and get_compile_threads() > 1:
        _renew_threads_after_a_fork(AsyncCompile.pool)
        prepare = CppPythonBindingsCodeCache.load_pybinding_async  # it builds nothing until its result is called
        _begun[os.getpid()] = AsyncCompile.pool().submit(contextvars.copy_context().run, prepare, ["float*"], _SOURCE)


def wait_for_warm_up() -> None:
    """If it failed, so will the first real kernel, which reports that."""
    from torch._inductor.async_compile import AsyncCompile

    _renew_threads_after_a_fork(AsyncCompile.pool)
    wait([future for process, future in _begun.items() if process == os.getpid()])


@cache
def _renew_threads_after_a_fork(pool: Any) -> None:
    """A child inherits Inductor's pool without its threads, and would wait for its first kernel for ever."""
    if hasattr(os, "register_at_fork"):  # Windows does not fork
        os.register_at_fork(after_in_child=pool.cache_clear)
