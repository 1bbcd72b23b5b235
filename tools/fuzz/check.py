"""Running one program through lowtide and eagerly, and judging the difference."""

from __future__ import annotations

import itertools
import linecache
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import lowtide
from lowtide.compat.dynamo_graphs import storage_of
from lowtide.execute.intrinsics import random_state
from lowtide.measure.reference import in_float64, recorded_draws
from lowtide.measure.results import named_leaves, snapshot, training_state
from lowtide.policy import changed_policy
from lowtide.runtime.recording import recording
from tools.fuzz.forcing import forcing_layer_loops, forcing_mask_runs, forcing_parts
from tools.fuzz.program import Call, Program

# Random programs cancel, so that a result can be all rounding noise, and the project's comparison would cry wolf.
# Errors are therefore measured against 1, the size of the data, where a result is smaller. In float64, which most
# programs use, that still sees an error of a billionth.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 0.1}
_TIMES_EAGERS_ERROR = 16

_LOADS = itertools.count()


class InvalidProgramError(Exception):
    """Eager rejects the program, or gives nothing that can be compared."""


@dataclass(frozen=True)
class Outcome:
    fault: str | None = None  # "raises ..." or "differs ..."
    detail: str = ""
    rules: frozenset[str] = frozenset()


def check(program: Program) -> Outcome:
    dtype = getattr(torch, program.dtype)
    try:
        run = _Run(program, dtype)
        with recorded_draws() as draws:
            eager = reference = run.results()
        shared_in_eager = run.shared
        if dtype != torch.float64:
            wide = _Run(program, torch.float64)
            with in_float64(draws):
                reference = wide.results()
    except Exception as error:
        raise InvalidProgramError(str(error)) from error
    if any(isinstance(value, Tensor) and not (value.abs() < 1e6).all() for value in eager.values()):
        raise InvalidProgramError("the results blow up")

    torch.compiler.reset()
    try:
        run = _Run(program, dtype, lambda target: lowtide.apply_passes(target, strict=True, **program.options))
        with recording() as recorded, _forced(program.parts):
            actual = run.results()
        rules = frozenset(rewrite.rule for run in recorded.runs for rewrite in run.runner.plan.rewrites)
    except Exception as error:
        return Outcome(f"raises {type(error).__name__}", f"{error}\n{traceback.format_exc()}")
    # Under a handler, a graph's own failure is only a warning, even with `strict`.
    reruns = [refusal.reason for refusal in recorded.refusals if refusal.reason.startswith("a graph raised")]
    if len(reruns) > sum(call.fails for call in program.calls):
        return Outcome("raises in a graph", reruns[0], rules)
    if shared := run.shared - shared_in_eager:
        return Outcome("differs from eager", "{} shares memory with {}".format(*min(shared)), rules)
    for name in {**eager, **actual}:
        if reason := _difference(actual.get(name), eager.get(name), reference.get(name)):
            return Outcome("differs from eager", f"{name}: {reason}", rules)
    return Outcome(rules=rules)


@contextmanager
def _forced(parts: int | str | None) -> Iterator[None]:
    if parts is None:
        with changed_policy(restructured_bytes=1, dwarfing=1.5):
            yield
        return
    forcing = forcing_parts(parts) if isinstance(parts, int) else forcing_layer_loops()
    with forcing, forcing_mask_runs(), changed_policy(smallest_stashed=64, clearly_more=1):
        yield


class _Run:
    def __init__(self, program: Program, dtype: torch.dtype, prepare: Callable[[Any], Any] = lambda eager: eager):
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
        if program.compiles_model:
            self.model = prepare(self.model)
        else:
            self.step = prepare(self.step)

    def results(self) -> dict[str, Any]:
        """Gradients are left between calls, so that the second adds into the first's."""
        torch.manual_seed(1)
        results = {}
        for index, (batches, health) in enumerate(self.calls):
            try:
                returned = self.step(self.model, batches, health)
            except AssertionError:
                returned = None
            state = {f"call{index}": {"returned": returned, **self._state(batches)}}
            self.shared |= _sharing(named_leaves(state))
            results |= snapshot(state)
        return named_leaves(results) | {"random state": random_state(torch.device(self.device))}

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


def _sharing(leaves: dict[str, Any]) -> set[tuple[str, str]]:
    """The pairs of names in one storage. An output on demand has none to ask about."""
    plain = {name: x for name, x in leaves.items() if type(x) in (Tensor, torch.nn.Parameter) and x.numel()}
    return {(a, b) for a, b in itertools.combinations(plain, 2) if storage_of(plain[a]) == storage_of(plain[b])}


def _cast(tensor: Tensor, dtype: torch.dtype, device: str) -> Tensor:
    """Unlike `to`, keeps gaps and zero strides."""
    storage = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    return storage.to(device, dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _load(source: str) -> dict[str, Any]:
    file = "<fuzzed program>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    module = ModuleType(f"fuzzed_{next(_LOADS)}")
    sys.modules[module.__name__] = module  # Dynamo imports a function's module by name, and remembers it
    exec(compile(source, file, "exec"), vars(module))
    return vars(module)


def _difference(actual: Any, eager: Any, reference: Any) -> str | None:
    if not isinstance(actual, Tensor) or not isinstance(eager, Tensor):
        return None if actual is eager else f"a {type(actual).__name__} where eager has a {type(eager).__name__}"
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        return f"{actual.dtype}{list(actual.shape)} where eager has {eager.dtype}{list(eager.shape)}"
    if not eager.is_floating_point() or not eager.numel():
        return None if torch.equal(actual, eager) else "not equal"
    error, own = ((result.double() - reference).abs().max().item() for result in (actual, eager))
    allowed = _TIMES_EAGERS_ERROR * own + _TOLERANCE[eager.dtype] * max(1, reference.abs().max().item())
    return None if error <= allowed else f"an error of {error:.3g} where {allowed:.3g} is allowed"
