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

from lowtide.patching import declare_wrapper

# A value of `allow_rnn` that Dynamo reads as true, and that no one else sets.
BETWEEN_GRAPHS: Any = "between graphs"


def _call_or_break(call: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(variable.value, nn.RNNBase):
        reason = f"{type(variable.value).__name__} runs eagerly"
        unimplemented(gb_type=reason, context="", explanation=reason, hints=[])
    return call(variable, *args, **kwargs)


def _is_asked_for() -> bool:
    return config.allow_rnn == BETWEEN_GRAPHS


declare_wrapper(UnspecializedNNModuleVariable, "call_function", _call_or_break, _is_asked_for)
