"""One run of a program, eagerly or through lowtide, and all that it leaves behind."""

from __future__ import annotations

import itertools
import linecache
import math
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

import lowtide
from lowtide.compat.dynamo_graphs import storage_of
from lowtide.execute.intrinsics import random_state
from lowtide.measure.results import named_leaves, snapshot, training_state
from tools.fuzz.network import Network
from tools.fuzz.program import Call, Program

STRIDES = ".stride()"
_LOADS = itertools.count()


class ProgramRun:
    def __init__(self, program: Program, dtype: torch.dtype, *, compiled: bool = False) -> None:
        scope = _load(program.source())
        torch.manual_seed(0)

        def converted(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return _cast(tensor, tensor.dtype, program.device)
            rounded = _cast(tensor.detach(), getattr(torch, program.dtype), "cpu")  # the float64 run gets these too
            return _cast(rounded, dtype, program.device).detach().requires_grad_(tensor.requires_grad)

        self.device, self.model, self.step = program.device, scope["Model"](), scope["step"]
        for tensor in (*self.model.parameters(), *self.model.buffers(), *self.model.momenta):
            tensor.data = converted(tensor)

        def arguments(call: Call) -> tuple[list[Any], Tensor]:
            batches = [scope["batch"](size, call.lead or program.sizes["B"]) for size in call.rows]
            health = torch.tensor(math.nan if call.fails else 1.0)
            return [tuple(map(converted, batch)) for batch in batches], converted(health)

        self.dtype, self.calls = dtype, list(map(arguments, program.calls))
        self.shared: set[tuple[str, str]] = set()
        self.errors: list[str] = []
        if compiled and program.compiles_model:
            self.model = lowtide.apply_passes(self.model, strict=True, **program.options)
        elif compiled:
            self.step = lowtide.apply_passes(self.step, strict=True, **program.options)

    def results(self) -> dict[str, Any]:
        """Gradients are left between calls, so that the second adds into the first's."""
        _seed(1)
        results = {}
        for index, (batches, health) in enumerate(self.calls):
            try:
                returned = self.step(self.model, batches, health)
            except AssertionError as error:
                returned = None
                self.errors.append(f"AssertionError: {error}")
            state = {f"call{index}": {"returned": returned, **self._state(batches)}}
            self.shared |= _sharing(named_leaves(state))
            results |= snapshot(state)
        return named_leaves(results) | _generators(self.device)

    def _state(self, batches: list[Any]) -> dict[str, Any]:
        model = self.model
        numbers = [*model.log, model.total, model.calls, model.optimizer.param_groups[0]["lr"]]
        return {
            **dict(model.named_parameters()),
            **training_state(model, batches),
            "momenta": model.momenta,
            "optimizer": model.optimizer.state_dict()["state"],
            "numbers": torch.tensor(list(map(float, numbers)), dtype=self.dtype),
        }


class NetworkRun:
    def __init__(self, network: Network, dtype: torch.dtype, *, compiled: bool = False) -> None:
        scope, self.device = _load(network.source()), network.device
        torch.manual_seed(0)

        def like(tensor: Tensor) -> Tensor:
            return tensor.to(getattr(torch, network.dtype)).to(self.device, dtype)

        self.model, self.step = scope["Model"]().to(self.device, dtype), scope["step"]
        self.inputs = [scope["batch"](size, like) for size in network.batches]
        self.shared: set[tuple[str, str]] = set()
        self.errors: list[str] = []
        self.call = model = torch.jit.script(self.model) if network.target == "script" else self.model
        options = {"strict": True, **network.options}
        if compiled and network.target == "backend":
            self.call = torch.compile(model, backend="lowtide", options=options)
        elif compiled:
            self.call = lowtide.apply_passes((lambda x: model(x)) if network.target == "function" else model, **options)
        self.model = model

    def results(self) -> dict[str, Any]:
        """What a step has kept is read only at the end, after whatever the later steps have changed."""
        seen: list[Any] = []

        @contextmanager
        def noting_errors() -> Iterator[None]:
            try:
                yield
            except lowtide.LowtideError:
                raise
            except Exception as error:
                seen.append(type(error).__name__)
                self.errors.append(f"{type(error).__name__}: {error}")

        _seed(1)
        results = {}
        with torch.jit.optimized_execution(False):  # the optimiser swaps in kernels that draw other numbers
            for index, x in enumerate(self.inputs):
                self.step(self.model, self.call, x, seen, noting_errors)
                seen.append("end of step")
                state = dict(self.model.named_parameters()) | training_state(self.model, x)
                results |= _with_strides({f"call{index}": state})
        return _with_strides({"seen": seen}) | results | _generators(self.device)


def _with_strides(nest: Any) -> dict[str, Any]:
    """The stride of a dimension of one element means nothing."""
    tensors = {name: leaf for name, leaf in named_leaves(nest).items() if isinstance(leaf, Tensor)}
    strides = {
        name + STRIDES: [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
        for name, x in tensors.items()
    }
    return snapshot(nest) | strides


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def _generators(device: str) -> dict[str, Any]:
    _, words, *rest = np.random.get_state()
    return {
        "torch's generator": random_state(torch.device(device)),
        "Python's generator": hash(random.getstate()[1]),
        "NumPy's generator": hash((*words.tolist(), *rest)),
    }


def _sharing(leaves: dict[str, Any]) -> set[tuple[str, str]]:
    """The pairs of names in one storage. An output on demand has none to ask about."""
    plain = {name: x for name, x in leaves.items() if type(x) in (Tensor, torch.nn.Parameter) and x.numel()}
    return {(a, b) for a, b in itertools.combinations(plain, 2) if storage_of(plain[a]) == storage_of(plain[b])}


def _cast(tensor: Tensor, dtype: torch.dtype, device: str) -> Tensor:
    """Unlike `to`, keeps gaps and zero strides."""
    storage = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    return storage.to(device, dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _load(source: str) -> dict[str, Any]:
    name = f"fuzzed_{next(_LOADS)}"
    file = f"<{name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    module = ModuleType(name)
    sys.modules[module.__name__] = module  # Dynamo imports a function's module by name, and remembers it
    exec(compile(source, file, "exec"), vars(module))
    return vars(module)
