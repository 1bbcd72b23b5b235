"""A draw from Python's `random` ends the graph.

Dynamo would make the number a float64 tensor, which changes the type of a loss that it scales. For a `random.Random`,
it would repeat the first call's numbers in every later call.
"""

from __future__ import annotations

from typing import Any, NoReturn

from torch._dynamo.variables import user_defined
from torch._dynamo.variables.misc import RandomClassVariable, RandomVariable

from lowtide.capture.patches.intercept import Reach, end_graph, intercepts


@intercepts(user_defined, "call_random_fn", Reach.BACKWARD)
@intercepts(RandomClassVariable, "call_function", Reach.BACKWARD)
@intercepts(RandomVariable, "call_method", Reach.BACKWARD)
def _leave_to_python(*_: Any, **__: Any) -> NoReturn:
    end_graph("Python's random numbers are drawn between graphs", "Draw them with torch, or pass them in.")
