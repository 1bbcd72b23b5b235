"""lowtide's settings for Dynamo. They are set only while it traces, so they add nothing to a compiled call's time."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo import config, trace_rules
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch.utils._python_dispatch import any_torch_dispatch_mode_on_stack

from lowtide.capture.fallbacks import fall_back
from lowtide.capture.patches.frames import as_written
from lowtide.capture.patches.intercept import Reach, breaks_as_asked, fallbacks, intercepts
from lowtide.capture.patches.numpy_values import scalars_as_constants
from lowtide.capture.patches.recurrent import BETWEEN_GRAPHS
from lowtide.compat.threads import compiling, with_callers_settings
from lowtide.remarks import Refusal

# Each shape, mode and set of options is one compilation, and past the limit Dynamo runs the code eagerly.
_RECOMPILE_LIMIT = 64
# Dynamo takes some twenty frames for each call that it follows, and peft around transformers nests fifty calls.
_RECURSION_LIMIT = 3000
_SETTINGS = {
    "trace_autograd_ops": True,
    "optimize_ddp": False,  # it would split the graph at every bucket
    "trace_numpy": False,
    # Each of these shortcuts lets a graph run after something that it relies on has changed.
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
}
_UNDER_A_MODE = Refusal("capture", "Dynamo does not compile under a TorchDispatchMode, so that call runs eagerly")


@intercepts(CatchErrorsWrapper, "__call__", Reach.BACKWARD)
@with_callers_settings
def _with_settings(convert: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    if any_torch_dispatch_mode_on_stack() and not trace_rules.check(frame.f_code):
        fall_back(_UNDER_A_MODE, fallbacks().options)
        return as_written()  # Dynamo would never look at this code again
    limit = max(config.recompile_limit, _RECOMPILE_LIMIT)
    with (
        compiling(),
        _deep_recursion(),
        breaks_as_asked(),
        scalars_as_constants(),
        config.patch(_SETTINGS | {"allow_rnn": config.allow_rnn or BETWEEN_GRAPHS, "recompile_limit": limit}),
    ):
        return convert(converter, frame, *args, **kwargs)


@contextmanager
def _deep_recursion() -> Iterator[None]:
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(max(usual, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)
