"""The progress line appears on a terminal during long work, and nowhere else."""

import io
import sys
import threading

import pytest

from lowtide import progress as module
from lowtide.progress import progress


class Screen(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.terminal, self.changed = terminal, threading.Condition()

    def isatty(self):
        return self.terminal

    def write(self, text):
        with self.changed:
            self.changed.notify_all()
            return super().write(text)

    def shows(self, text):
        with self.changed:
            return self.changed.wait_for(lambda: text in self.getvalue(), timeout=30)


def attach(monkeypatch, *, terminal, delay):
    screen = Screen(terminal)
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(module, "DELAY", delay)
    monkeypatch.setattr(module, "INTERVAL", 0.001)
    return screen


def test_long_work_is_shown_and_then_erased(monkeypatch):
    screen = attach(monkeypatch, terminal=True, delay=0)
    with progress("reading", total=4) as bar:
        bar.advance("first")
        assert screen.shows("reading: 1/4")
        assert screen.shows("left, first")
        with progress("compiling"):
            assert screen.shows("first > compiling")
    assert screen.getvalue().endswith("\r\x1b[K")


@pytest.mark.parametrize(("terminal", "delay"), [(False, 0), (True, 3600)], ids=["no terminal", "short work"])
def test_otherwise_nothing_is_written(monkeypatch, terminal, delay):
    screen = attach(monkeypatch, terminal=terminal, delay=delay)
    with progress("reading") as bar:
        bar.advance()
    assert screen.getvalue() == ""


def test_an_error_stops_the_painter(monkeypatch):
    attach(monkeypatch, terminal=True, delay=0)
    threads = threading.active_count()
    with pytest.raises(KeyError), progress("reading"):
        raise KeyError
    assert threading.active_count() == threads
