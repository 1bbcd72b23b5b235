"""Python imports this as each process on the stand-in starts."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from tools.dry_gpu import state


class _WithRealConstants(SourceFileLoader):
    """Inductor folds constants by running them on the device and reading them back, so it needs their real values.

    Otherwise a `full([], 0)` becomes whatever that memory held, and rewrites that look for zeros stop firing.
    """

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch._inductor.constant_folding" else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        fold = module.ConstantFolder.run

        def run(folder: Any) -> Any:
            from tools.dry_gpu.values.calls import Computing

            with Computing():
                return fold(folder)

        module.ConstantFolder.run = run


sys.meta_path.insert(0, _WithRealConstants)
if state.computes_values():
    from tools.dry_gpu.values.start import compute_from_now_on

    compute_from_now_on()
