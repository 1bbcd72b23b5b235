"""Logs transformers' `warning_once` and `info_once` without ending the graph: one comes between a head and its loss."""

from __future__ import annotations

from typing import Any

from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.misc import LoggingLoggerVariable

from lowtide.capture.patches.deferred import defer
from lowtide.capture.patches.intercept import Arguments, Keywords, Reach, held, intercepts


@intercepts(LoggingLoggerVariable, "call_method", Reach.BACKWARD)
def _log_once(call: Any, logger: Any, tx: Any, name: str, args: Arguments, kwargs: Keywords) -> VariableTracker:
    if name not in ("warning_once", "info_once") or kwargs:
        return call(logger, tx, name, args, kwargs)
    if all(each.is_python_constant() for each in args):  # later calls with this message would log nothing
        getattr(logger.value, name)(*(each.as_python_constant() for each in args))
    elif tx.output.current_tracer.parent is None:
        defer(tx, _log, [held(tx, logger.value), ConstantVariable.create(name), *args])
    else:  # a checkpoint's values cannot be read after the graph
        return call(logger, tx, name, args, kwargs)
    return ConstantVariable.create(None)


def _log(logger: Any, name: str, *args: Any) -> None:
    getattr(logger, name)(*args)
