"""Float32 sums in a CPU's generated kernels, taken by blocks as ATen takes them.

Inductor adds up to 4,096 terms one after another, with several times eager's error. It has a hook for a helper that
sums in a cascade, but its own helper lives on the heap. Ours is four registers, so it costs next to nothing.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lowtide.compat.threads import wrapped_in_this_thread
from lowtide.errors import ChangedTextError

_FEW_TERMS = 16
_PRELUDE = "#include <torch/csrc/inductor/cpp_prefix.h>"
_DECLARATION = re.compile(r"CascadeSumHelper<(.+), 4096>")
_HELPER = """
template <typename T>
struct Cascade {
    T ones = T(0), sixteens = T(0), blocks = T(0), rest = T(0);
    uint64_t count = 0;
    explicit Cascade(uint64_t) {}
    C10_ALWAYS_INLINE T carry() {
        if (C10_LIKELY(++count % 16)) return ones;
        sixteens = sixteens + ones, ones = T(0);
        if (count % 256) return ones;
        blocks = blocks + sixteens, sixteens = T(0);
        if (count % 16384 == 0) rest = rest + blocks, blocks = T(0);
        return ones;
    }
};
template <typename T>
C10_ALWAYS_INLINE T cascade_sum_combine(const T& term, Cascade<T>* sum) {
    sum->ones = sum->ones + term;
    return sum->carry();
}
template <typename T>
C10_ALWAYS_INLINE T cascade_sum_combine(const T& term, int64_t lanes, Cascade<T>* sum) {
    sum->ones = T::set(sum->ones, sum->ones + term, lanes);
    return sum->carry();
}
template <typename T>
C10_ALWAYS_INLINE T cascade_sum_final(Cascade<T>* sum) {
    return sum->ones + sum->sixteens + sum->blocks + sum->rest;
}
"""


@contextmanager
def summing_in_cascades() -> Iterator[None]:
    """For the kernels that this thread generates."""
    from torch._inductor.codegen.cpp import CppKernel, KernelGroup

    with ExitStack() as stack:
        stack.enter_context(wrapped_in_this_thread(CppKernel, "need_use_acc_helper", _needs_helper))
        stack.enter_context(wrapped_in_this_thread(CppKernel, "_acc_helper_init", _declaration))
        stack.enter_context(wrapped_in_this_thread(KernelGroup, "codegen_group", _source))
        yield


def _needs_helper(usual: Callable[..., bool], kernel: Any, kind: str, dtype: torch.dtype, use_scalar: bool) -> bool:
    if kind != "sum" or dtype is not torch.float32:
        return usual(kernel, kind, dtype, use_scalar)
    terms = math.prod(kernel.call_ranges[kernel.reduction_depth :])
    return bool(getattr(terms, "free_symbols", None) or terms > _FEW_TERMS)


def _declaration(usual: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    line = usual(*args, **kwargs)
    if line.lstrip().removeprefix("static ").startswith("WelfordHelper<"):
        return line
    if not (match := _DECLARATION.match(line)):
        raise ChangedTextError("a sum's helper", line)
    return f"Cascade<{match[1]}>{line[match.end() :]}"


def _source(usual: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    source = usual(*args, **kwargs)
    if "Cascade<" not in source:
        return source
    if _PRELUDE not in source:
        raise ChangedTextError("a kernel's header", source)
    return source.replace(_PRELUDE, _PRELUDE + _HELPER)
