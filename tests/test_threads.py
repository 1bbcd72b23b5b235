"""One thread compiles, or runs eagerly, and the others go on as before."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.capture.overrides import running_eagerly
from lowtide.compat.symbolic import Scope


class Head(nn.Linear):
    def __init__(self):
        super().__init__(16, 200)

    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x).tanh() + torch.eye(len(x), 200), labels)


@pytest.fixture
def data():
    return torch.randn(40, 16), torch.randint(200, (40,))


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def counting_backend():
    events = []

    def backend(module, _):
        events.append("compiled")
        return lambda *args: events.append("ran") or module(*args)

    return backend, events


@pytest.mark.parametrize("executor", ["aten", "inductor"])
def test_another_threads_compiled_code_runs_in_the_middle_of_every_trace(executor, data, monkeypatch):
    backend, events = counting_backend()
    layers = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    others = torch.compile(lambda x: layers(x), backend=backend)
    others(x := torch.ones(3))
    trace, seen = Scope.trace, []

    def interrupted_trace(scope, function, *args):
        def interrupted(*inputs):
            seen.append(pool.submit(lambda: (others(x), gc.isenabled())))
            seen[-1].exception(timeout=20)  # it times out if it has to compile, which waits for this trace
            return function(*inputs)

        return trace(scope, interrupted, *args)

    monkeypatch.setattr(Scope, "trace", interrupted_trace)
    with ThreadPoolExecutor(1) as pool:
        lowtide.apply_passes(Head(), executor=executor, shard_size=8, strict=True)(*data).backward()
    assert seen
    assert all(future.result()[1] for future in seen)
    assert events == ["compiled", *["ran"] * (1 + len(seen))]


def test_first_calls_at_once(data):
    models = [Head(), Head()]
    lean = [lowtide.apply_passes(copy.deepcopy(each), executor="aten", shard_size=8, strict=True) for each in models]
    barrier, thresholds = threading.Barrier(3), gc.get_threshold()

    def gradients(model):
        return torch.autograd.grad(model(*data), model.parameters())

    def together(model):
        barrier.wait()
        return gradients(model)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(together, [*lean, lean[0]]))
    torch.testing.assert_close(results, [gradients(each) for each in (*models, models[0])])
    assert gc.get_threshold() == thresholds
    assert not torch._dynamo.config.trace_autograd_ops


def test_running_eagerly_is_for_one_thread():
    backend, events = counting_backend()
    double = torch.compile(lambda x: x * 2, backend=backend)
    with running_eagerly():
        double(torch.ones(2))
        assert not events
        in_another_thread(lambda: double(torch.ones(2)))
    assert events == ["compiled", "ran"]


def test_a_compiled_optimizer_does_not_forbid_another_threads_graph_breaks(data, monkeypatch):
    @torch.compile(backend="eager")
    def broken(x):
        return x * 2 if x.sum() > 0 else x

    model, results = Head(), []
    optimizer = lowtide.apply_passes(torch.optim.SGD(model.parameters(), 0.1), executor="aten")
    forward = lowtide.runtime.runner.Runner.forward

    def interrupted(*args):
        results.append(in_another_thread(lambda: broken(torch.ones(()))))
        return forward(*args)

    monkeypatch.setattr(lowtide.runtime.runner.Runner, "forward", interrupted)
    model(*data).backward()
    optimizer.step()
    assert results == [2]
