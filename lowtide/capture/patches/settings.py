"""lowtide's settings for Dynamo. They are set only while it traces, so they add nothing to a compiled call's time."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo import config, utils
from torch._dynamo.convert_frame import CatchErrorsWrapper

from lowtide.capture.patches.intercept import Reach, breaks_as_asked, intercepts
from lowtide.capture.patches.recurrent import BETWEEN_GRAPHS
from lowtide.compat.threads import compiling

# Each shape, mode and set of options is one compilation, and past the limit Dynamo runs the code eagerly.
_RECOMPILE_LIMIT = 64
# Dynamo takes some twenty frames for each call that it follows, and peft around transformers nests fifty calls.
_RECURSION_LIMIT = 3000


@intercepts(CatchErrorsWrapper, "__call__", Reach.BACKWARD)
def _with_settings(convert_frame: Any, *args: Any, **kwargs: Any) -> Any:
    # transformers adds these to every logger, and calls one between the head and the loss.
    notices = {getattr(logging.Logger, name) for name in ("warning_once", "info_once") if hasattr(logging.Logger, name)}
    with (
        compiling(),
        _deep_recursion(),
        breaks_as_asked(),
        config.patch(
            trace_autograd_ops=True,
            allow_rnn=config.allow_rnn or BETWEEN_GRAPHS,
            optimize_ddp=False,  # it would split the graph at every bucket
            recompile_limit=max(config.recompile_limit, _RECOMPILE_LIMIT),
            ignore_logging_functions=config.ignore_logging_functions | notices,
        ),
    ):
        return convert_frame(*args, **kwargs)


@contextmanager
def _deep_recursion() -> Iterator[None]:
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(max(usual, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)


@intercepts(utils, "_get_dynamo_config_for_logging", Reach.BACKWARD)
def _settings_for_the_log(describe: Any) -> str | None:
    with config.patch(ignore_logging_functions=set()):  # torch 2.11 tries to write them as JSON, and logs its failure
        return describe()
