"""Running one program through lowtide and eagerly, and judging the difference."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowtide.measure.reference import in_float64, recorded_draws
from lowtide.policy import changed_policy
from lowtide.remarks import Rewrite
from lowtide.runtime.recording import recording
from tools.fuzz.forcing import forcing_layer_loops, forcing_mask_runs, forcing_parts
from tools.fuzz.network import Network
from tools.fuzz.program import Program
from tools.fuzz.runs import STRIDES, NetworkRun, ProgramRun

# Random programs cancel, so that a result can be all rounding noise, and the project's comparison would cry wolf.
# Errors are therefore measured against 1, the size of the data, where a result is smaller. In float64, which most
# programs use, that still sees an error of a billionth.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 0.1}
_TIMES_EAGERS_ERROR = 16


class InvalidProgramError(Exception):
    """Eager rejects the program, or gives nothing that can be compared."""


@dataclass(frozen=True)
class Outcome:
    fault: str | None = None  # such as "raises KeyError" or "differs from eager"
    detail: str = ""
    rules: frozenset[str] = frozenset()


def check(program: Program | Network) -> Outcome:
    dtype = getattr(torch, program.dtype)
    new_run = partial(NetworkRun if isinstance(program, Network) else ProgramRun, program)
    try:
        in_eager = new_run(dtype)
        eager = reference = in_eager.results()
        if dtype != torch.float64:
            again, wide = new_run(dtype), new_run(torch.float64)
            with recorded_draws() as draws:
                again.results()
            with in_float64(draws):
                reference = wide.results()
    except Exception as error:
        raise InvalidProgramError(str(error)) from error
    if any(isinstance(value, Tensor) and not (value.abs() < 1e6).all() for value in eager.values()):
        raise InvalidProgramError("the results blow up")
    if eager.keys() != reference.keys():
        raise InvalidProgramError("the float64 run takes another course")

    torch.compiler.reset()
    try:
        run = new_run(dtype, compiled=True)
        with recording() as recorded, _forced(program.parts) if isinstance(program, Program) else nullcontext():
            actual = run.results()
        rewrites = [*recorded.remarks, *(each for run in recorded.runs for each in run.runner.plan.rewrites)]
        rules = frozenset(each.rule for each in rewrites if isinstance(each, Rewrite))
    except Exception as error:
        return Outcome(f"raises {type(error).__name__}", f"{error}\n{traceback.format_exc()}")
    if _kinds(run.errors) != _kinds(in_eager.errors):
        return Outcome("raises other errors", f"{run.errors} where eager raises {in_eager.errors}", rules)
    # Under a handler, a graph's own failure is only a warning, even with `strict`.
    reruns = [refusal.reason for refusal in recorded.refusals if refusal.reason.startswith("a graph raised")]
    if len(reruns) > (sum(call.fails for call in program.calls) if isinstance(program, Program) else len(run.errors)):
        return Outcome("raises in a graph", reruns[0], rules)
    if shared := run.shared - in_eager.shared:
        return Outcome("differs from eager", "{} shares memory with {}".format(*min(shared)), rules)
    # Strides come last, so that they hide no wrong value.
    for name in sorted({**eager, **actual}, key=lambda name: name.endswith(STRIDES)):
        if reason := _difference(actual.get(name), eager.get(name), reference.get(name)):
            fault = "has other strides" if name.endswith(STRIDES) else "differs from eager"
            return Outcome(fault, f"{name}: {reason}", rules)
    return Outcome(rules=rules)


def _kinds(errors: list[str]) -> list[str]:
    return [error.partition(":")[0] for error in errors]


@contextmanager
def _forced(parts: int | str | None) -> Iterator[None]:
    if parts is None:
        with changed_policy(restructured_bytes=1, dwarfing=1.5):
            yield
        return
    forcing = forcing_parts(parts) if isinstance(parts, int) else forcing_layer_loops()
    with forcing, forcing_mask_runs(), changed_policy(smallest_stashed=64, clearly_more=1):
        yield


def _difference(actual: Any, eager: Any, reference: Any) -> str | None:
    if type(actual) is type(eager) is float:
        dtype = torch.float64 if eager == reference else torch.float32
        actual, eager, reference = (torch.tensor(each, dtype=dtype) for each in (actual, eager, reference))
    if not isinstance(actual, Tensor) or not isinstance(eager, Tensor):
        is_same = type(actual) is type(eager) and actual == eager
        return None if is_same else f"{_named(actual)} where eager has {_named(eager)}"
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        return f"{actual.dtype}{list(actual.shape)} where eager has {eager.dtype}{list(eager.shape)}"
    if not eager.is_floating_point() or not eager.numel():
        return None if torch.equal(actual, eager) else "not equal"
    error, own = ((result.double() - reference).abs().max().item() for result in (actual, eager))
    allowed = _TIMES_EAGERS_ERROR * own + _TOLERANCE[eager.dtype] * max(1, reference.abs().max().item())
    return None if error <= allowed else f"an error of {error:.3g} where {allowed:.3g} is allowed"


def _named(value: Any) -> str:
    return "a tensor" if isinstance(value, Tensor) else repr(value)
