"""Which Python numbers become inputs of the graph instead of constants in it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from torch._dynamo.pgo import FrameStateSizeEntry, process_automatic_dynamic
from torch._dynamo.variables import SymNodeVariable, VariableTracker
from torch._dynamo.variables import builder as builders
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.optim import Optimizer

from lowtide.compat.steps.intercept import intercepts, notes, python_object


@dataclass
class _Numbers:
    optimizers: set[str] = field(default_factory=set)  # by the name of their source
    counters: dict[int, Any] = field(default_factory=dict)  # the first symbol seen with each value


@intercepts(VariableBuilder, "wrap_user_defined")
def _remember_optimizer(wrap: Any, builder: Any, value: Any) -> VariableTracker:
    variable = wrap(builder, value)
    if isinstance(python_object(variable), Optimizer):
        notes(builder.tx.output, _Numbers).optimizers.add(builder.source.name)
    return variable


@intercepts(builders, "is_int_specialization_case")
def _global_counters_may_vary(is_constant: Any, value: int, source: Any) -> bool:
    # Dynamo holds every integer reached through a global constant, so a step counter would recompile for ever.
    kind = source.guard_source
    in_module = kind.is_specialized_nn_module() or kind.is_unspecialized_nn_module()
    return is_constant(value, source) and (kind.is_local() or in_module or "__defaults__" in source.name)


@intercepts(VariableBuilder, "wrap_literal")
def _wrap_literal(wrap: Any, builder: Any, value: Any) -> VariableTracker:
    if type(value) not in (int, float) or not math.isfinite(value) or not _will_change(builder):
        return wrap(builder, value)
    if type(value) is float:
        for seen in (value, -value - 1):  # Dynamo makes a float an input once it has seen two values
            process_automatic_dynamic(builder.tx, builder.source.name, FrameStateSizeEntry.make_scalar(seen))  # type: ignore[arg-type]
        return builder.wrap_symfloat(value)
    counter = builder.wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
    if isinstance(counter, SymNodeVariable):
        # Guarding that equal counters stay equal lets all parameters share one bias correction.
        first = notes(builder.tx.output, _Numbers).counters.setdefault(value, counter.sym_num)
        bool(counter.sym_num == first)
    return counter


def _will_change(builder: Any) -> bool:
    """Is this a learning rate or part of an optimizer's state? Waiting to see it change would cost a compilation."""
    name = builder.source.name
    for optimizer in notes(builder.tx.output, _Numbers).optimizers:
        if f"{optimizer}.state" in name or (f"{optimizer}.param_groups" in name and name.endswith("['lr']")):
            return True
    return False
