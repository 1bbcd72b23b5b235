"""The progress line appears on a terminal during long work, and nowhere else. No stderr can harm training."""

import io
import logging
import os
import sys
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.comptime import comptime

import lowtide
from lowtide import errors
from lowtide import progress as module
from lowtide.progress import progress, say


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


def closed():
    (stream := io.StringIO()).close()
    return stream


def broken_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    return io.TextIOWrapper(io.FileIO(writing, "w"), write_through=True)


def ascii_only():
    return io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)


STREAMS = {
    "only write": lambda: SimpleNamespace(write=len),
    "closed": closed,
    "none": lambda: None,
    "broken pipe": broken_pipe,
    "ascii": ascii_only,
}


@pytest.mark.parametrize("stream", STREAMS)
def test_training_is_compiled_whatever_stderr_is(stream, monkeypatch, capsys):
    model = lowtide.apply_passes(torch.nn.Linear(2, 2), executor="aten", strict=True)
    optimizer = torch.optim.SGD(model.parameters())
    with monkeypatch.context() as patch, warnings.catch_warnings():
        patch.delenv("LOWTIDE_QUIET")
        patch.setattr(errors, "_warned", set())
        patch.setattr(sys, "stderr", STREAMS[stream]())
        patch.setattr(warnings, "_showwarnmsg_impl", lambda shown: sys.stderr.write(str(shown.message)))
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        errors.warn_once("test", "in modèle.py")
    assert len(lowtide.explain(model).plans) == 1
    assert capsys.readouterr().out == ""


def test_what_dynamo_logs_to_a_closed_stderr_is_dropped(monkeypatch):
    def log(_):
        logging.StreamHandler(closed()).handle(logging.makeLogRecord({"msg": "a graph break"}))

    def double(x):
        comptime(log)
        return x * 2

    monkeypatch.setattr(sys, "stderr", stream := closed())
    assert lowtide.apply_passes(double, executor="aten", strict=True)(torch.ones(1)) == 2
    assert sys.stderr is stream


def test_what_stderr_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := ascii_only())
    say("modèle.py")
    assert stream.buffer.getvalue() == rb"mod\xe8le.py"


def test_a_broken_pipe_is_left_with_nothing_to_flush_at_exit(monkeypatch):
    stream = io.TextIOWrapper(io.BufferedWriter(broken_pipe().detach()), line_buffering=True)
    for name in ("stderr", "__stderr__"):
        monkeypatch.setattr(sys, name, stream)
    say("a line\n")
    stream.close()  # it flushes
