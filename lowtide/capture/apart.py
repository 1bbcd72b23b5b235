"""Takes an update that cannot be traced out of a whole step, so that it runs as a compiled optimizer's would.

After a break inside its loop, Dynamo would run the update eagerly and compile each helper that it calls.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from lowtide.compat.optimizers import SchedulerAware
from lowtide.options import Options


class UpdatesApart:
    """The optimizers of one compiled function that have a `step` of their own while that function runs."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._steps: weakref.WeakKeyDictionary[Optimizer, _StepApart] = weakref.WeakKeyDictionary()

    def take(self, optimizer: Optimizer, cleanups: ExitStack) -> bool:
        """Whether that changed anything. No byte budget counts an update in stretches, so one keeps its optimizers."""
        if optimizer in self._steps or isinstance(self._options.budget, int):
            return False
        self._steps[optimizer] = _StepApart(optimizer, self._options)
        cleanups.enter_context(self._steps[optimizer].in_place())
        return True

    def put_in_place(self, cleanups: ExitStack) -> None:
        for step in list(self._steps.values()):
            cleanups.enter_context(step.in_place())


class _StepApart(SchedulerAware):
    def __init__(self, optimizer: Optimizer, options: Options) -> None:
        from lowtide.capture.update import Update  # it is a compiled function itself

        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self._update = Update(options)
        self._own: Callable[..., Any] | None = None

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._own, SchedulerAware):  # the optimizer is compiled already
            return self._own(*args, **kwargs)
        return self._update(self._optimizer(), self._own, args, kwargs)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        attributes = vars(self._optimizer())
        if attributes.get("step") is self:
            yield
            return
        self._own, attributes["step"] = attributes.get("step"), self
        try:
            yield
        finally:
            own, self._own = self._own, None
            if own is None:
                del attributes["step"]
            else:
                attributes["step"] = own
