"""torch's recurrent layers run between graphs.

Dynamo gives up a whole frame as soon as it names one, head and loss included. When allowed to trace one, it unrolls
every time step. Under our settings it does neither: the call is an ordinary graph break.
"""

from __future__ import annotations

from typing import Any

from torch import nn
from torch._dynamo import config
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

# A value of `allow_rnn` that Dynamo reads as true, and that no one else sets.
BETWEEN_GRAPHS: Any = "between graphs"

_call_module = UnspecializedNNModuleVariable.call_function


def _call_or_break(variable: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(variable.value, nn.RNNBase) and config.allow_rnn == BETWEEN_GRAPHS:
        reason = f"{type(variable.value).__name__} runs eagerly"
        unimplemented(gb_type=reason, context="", explanation=reason, hints=[])
    return _call_module(variable, *args, **kwargs)


UnspecializedNNModuleVariable.call_function = _call_or_break  # type: ignore[method-assign, assignment]
