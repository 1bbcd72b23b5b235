"""Keeps signals waiting while weights are being updated, so that Ctrl-C leaves all of them updated or none.

A handler in Python may raise, or save a checkpoint, between any two lines of the main thread. A signal mask cannot
stop that, since another thread may receive the signal. So the handlers are swapped for one that only takes a note.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_SIGNALS = sorted(signal.valid_signals())


class _Thread(threading.local):
    def __init__(self) -> None:
        self.depth = 0  # of `releasing_signals`
        self.keeps = False
        self.handlers: dict[int, Any] = {}
        self.arrived: dict[int, FrameType | None] = {}


_thread = _Thread()


@contextmanager
def releasing_signals() -> Iterator[None]:
    """Signals can be held only inside this context, and no longer than the outermost lasts."""
    outer = _thread.depth
    try:
        _thread.depth = outer + 1
        yield
    finally:
        _thread.depth = outer
        if not outer:
            release_signals()


@contextmanager
def holding_signals() -> Iterator[None]:
    """For an update that is several graphs, each of which would release the signals at its end."""
    with releasing_signals():
        outer, _thread.keeps = _thread.keeps, True
        try:
            hold_signals()
            yield
        finally:
            _thread.keeps = outer


def hold_signals() -> None:
    if _thread.depth and not _thread.handlers and threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                _thread.handlers[number] = handler
                signal.signal(number, _note)


def release_signals() -> None:
    """Put the handlers back, and then run those whose signals have arrived."""
    if _thread.keeps or not _thread.handlers:
        return
    handlers, _thread.handlers = _thread.handlers, {}
    with ExitStack() as stack:  # it goes on after a handler has raised
        for number, handler in handlers.items():
            stack.callback(_deliver, number, handler)
        for number, handler in handlers.items():
            stack.callback(_restore, number, handler)


def _note(number: int, frame: FrameType | None) -> None:
    _thread.arrived[number] = frame


def _restore(number: int, handler: Any) -> None:
    if signal.getsignal(number) is _note:
        signal.signal(number, handler)


def _deliver(number: int, handler: Any) -> None:
    if number in _thread.arrived:
        handler(number, _thread.arrived.pop(number))
