"""Handles errors in a running graph: undoes its effects if it has written nothing yet, and else tells the user.

An error is *final* if the graph may already have changed something, so that its code must not run again.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from lowtide.compat.devices import default_generator
from lowtide.execute.codegen import Runnable
from lowtide.execute.signals import hold_signals, releasing_signals
from lowtide.graph.sizes import Sizes

_NOTICE = (
    "lowtide: the step failed after its first update, so the weights, and whatever else it changes in place, are "
    "partly updated. Load a checkpoint before training on."
)
_FINAL = "_lowtide_final"


class AsWrittenError(Exception):
    """Raised instead of running a graph, to make its frame run uncompiled."""


class Transaction(partial[Any]):
    """A compiled graph that has changed nothing when it raises, unless its error is final."""

    def __call__(self, *args: Any) -> Any:
        with releasing_signals():
            return super().__call__(*args)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.has_written = False
        self.gradients: list[tuple[torch.Tensor, torch.Tensor]] = []


_thread = _Thread()


def noting_partial_updates(run: Runnable, last_safe_line: int) -> Runnable:
    """Wrap `run` so that an error after `last_safe_line`, where it may have written an input, says so and is final.

    No signal's handler runs from its start on.
    """

    def noting(inputs: list[Any], sizes: Sizes) -> Sequence[Any]:
        hold_signals()
        try:
            results = run(inputs, sizes)
        except BaseException as error:
            inside = error.__traceback__ and error.__traceback__.tb_next
            if inside and inside.tb_lineno > last_safe_line:
                note_partial_update(error)
            raise
        _thread.has_written = True
        return results

    return noting


def note_partial_update(error: BaseException) -> None:
    """Its type stays, since callers catch an OutOfMemoryError or a KeyboardInterrupt by that."""
    message = error.args[:1] if error.args and isinstance(error.args[0], str) else ()
    error.args = ("\n".join([*message, _NOTICE]), *error.args[len(message) :])
    make_final(error)


def never_repeated(run: Runnable) -> Runnable:
    """For a graph with collectives. If its code ran again, this rank would issue more of them than the others."""

    def once(inputs: list[Any], sizes: Sizes) -> Sequence[Any]:
        try:
            results = run(inputs, sizes)
        except BaseException as error:
            make_final(error)
            raise
        _thread.has_written = True
        return results

    return once


def make_final(error: BaseException) -> None:
    """The graph may have changed something before it raised `error`, so its code must not run again."""
    vars(error)[_FINAL] = True


def is_final(error: BaseException) -> bool:
    return _FINAL in vars(error)


def set_gradient_aside(tensor: torch.Tensor) -> None:
    """Clear `.grad`, but keep the old gradient for as long as a failed check could require putting it back."""
    if tensor.grad is not None:
        _thread.gradients.append((tensor, tensor.grad))
        tensor.grad = None


@contextmanager
def restoring_generators_on_failure(devices: Iterable[torch.device]) -> Iterator[None]:
    generators = generators_of(devices)
    copies = [generator.clone_state() for generator in generators]  # unlike `get_state`, this makes no tensor
    try:
        yield
    except BaseException as error:
        for generator, copy in () if is_final(error) else zip(generators, copies, strict=True):
            generator.set_state(copy.get_state())
        raise


@contextmanager
def generators_set_to(devices: Iterable[torch.device], states: Sequence[torch.Generator]) -> Iterator[None]:
    with ExitStack() as stack:
        for generator, state in zip(generators_of(devices), states, strict=True):
            stack.callback(generator.set_state, generator.get_state())
            generator.set_state(state.get_state())
        yield


def generators_of(devices: Iterable[torch.device]) -> list[torch.Generator]:
    return [generator for generator in map(default_generator, devices) if generator]


@contextmanager
def undoing_on_failure() -> Iterator[None]:
    """Undo a frame's changes if it fails before any write. This wraps its graph and the Python arithmetic around it."""
    outer, _thread.has_written = _thread.has_written, False
    try:
        yield
    except BaseException as error:
        if _thread.has_written:
            make_final(error)
        if not is_final(error):
            for tensor, gradient in _thread.gradients:
                tensor.grad = gradient
        raise
    finally:
        _thread.has_written = outer
        _thread.gradients.clear()


_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("release_gradients() -> ()")
_library.impl("release_gradients", lambda: _thread.gradients.clear(), "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::release_gradients", lambda: None, lib=_library)
RELEASE_GRADIENTS = torch.fx.node.has_side_effect(torch.ops.lowtide.release_gradients.default)
