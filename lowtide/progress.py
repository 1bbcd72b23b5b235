"""Writes to stderr, and shows a one-line sign of life there for work that turns out to be long.

    with progress("accumulate", total=len(batches)) as bar:
        for batch in batches:
            ...
            bar.advance()

That line appears only if stderr is a terminal and the work outlasts `DELAY`, and it is erased at the end.
"""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress

DELAY = 3.0  # seconds before the line appears
INTERVAL = 0.25  # seconds between redraws

_ERASE_LINE = "\r\x1b[K"

# Outermost first. Nested work, such as a compilation inside a pass over the data, shares one line.
_open: list[Progress] = []


class Progress:
    def __init__(self, label: str, total: int | None) -> None:
        self.label, self.total = label, total
        self.done, self.note = 0, ""
        self.started = time.monotonic()

    def expect(self, steps: int) -> None:
        self.total = (self.total or 0) + steps

    def advance(self, note: str = "") -> None:
        """Count one unit of work as done."""
        self.done += 1
        self.note = note

    def __str__(self) -> str:
        elapsed = time.monotonic() - self.started
        parts = [f"{self.done}/{self.total}" if self.total else str(self.done or ""), _clock(elapsed)]
        if self.total and 0 < self.done < self.total:
            parts.append(f"{_clock(elapsed * (self.total / self.done - 1))} left")
        return f"{self.label}: " + ", ".join(part for part in (*parts, self.note) if part)


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Progress]:
    bar = Progress(label, total)
    finished = threading.Event()
    # A thread, because one unit of work, such as a compilation, can itself take minutes.
    painter = threading.Thread(target=_paint, args=(finished,), daemon=True) if not _open and _on_terminal() else None
    _open.append(bar)
    try:
        if painter:
            painter.start()
        yield bar
    finally:
        finished.set()
        if painter:
            painter.join()
        _open.remove(bar)


def _paint(finished: threading.Event) -> None:
    if finished.wait(DELAY):
        return
    while not finished.is_set():
        # A line that wraps cannot be erased.
        say(_ERASE_LINE + " > ".join(map(str, _open))[: shutil.get_terminal_size().columns - 1])
        finished.wait(INTERVAL)
    say(_ERASE_LINE)


def _on_terminal() -> bool:
    with suppress(Exception):
        return sys.stderr.isatty()
    return False


def say(text: str) -> None:
    """Never raises. stderr may be None, closed, a broken pipe or any object, and no message is worth a training run."""
    with suppress(Exception):
        stream = sys.stderr
        encoding = getattr(stream, "encoding", None) or "ascii"
        data = text.encode(encoding, "backslashreplace")
        if sys.stderr is sys.__stderr__:
            # Text that a broken pipe refuses would stay in the buffer, and Python would then exit with an error.
            stream.flush()
            os.write(stream.fileno(), data)
        else:
            stream.write(data.decode(encoding))
            stream.flush()


@contextmanager
def without_closed_stderr() -> Iterator[None]:
    """For torch's messages. Warnings and logs are dropped if there is no stderr, but raise if it is closed."""
    with redirect_stderr(None) if getattr(sys.stderr, "closed", False) else nullcontext():
        yield


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(int(seconds), 60))
