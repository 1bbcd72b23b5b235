"""Python imports this as each process on the stand-in starts."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from tools.dry_gpu import state


def _with_real_constants(module: ModuleType) -> None:
    """Inductor folds constants by running them on the device and reading them back, so it needs their real values.

    Otherwise a `full([], 0)` becomes whatever that memory held, and rewrites that look for zeros stop firing.
    """
    fold = module.ConstantFolder.run

    def run(folder: Any) -> Any:
        from tools.dry_gpu.values.calls import Computing

        with Computing():
            return fold(folder)

    module.ConstantFolder.run = run


def _with_a_large_host(module: ModuleType) -> None:
    """The driver skips large copies, so a pinned page takes no RAM until the CPU touches it."""
    module.spare_for_homes = lambda: max(0, int(os.environ[state.HOST_RAM]) - module.taken["RAM"])


_CHANGES = {"torch._inductor.constant_folding": _with_real_constants, "lowtide.hosting.homes": _with_a_large_host}


class _Changing(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _CHANGES else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _CHANGES[module.__name__](module)


sys.meta_path.insert(0, _Changing)
if state.computes_values():
    from tools.dry_gpu.values.start import compute_from_now_on

    compute_from_now_on()
