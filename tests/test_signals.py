"""A signal that arrives during an update waits until the weights, the state and the counters are all updated."""

import signal
import sys
from contextlib import contextmanager
from itertools import count

import pytest
import torch

import lowtide
from lowtide.compat.dynamo import leave_frame_alone
from lowtide.measure.results import snapshot
from tests.training import batch, decaying, trainer

DATA = batch()


class Stopped(Exception):
    pass


def stop(*_):
    raise Stopped


@contextmanager
def signalled(number, weights, delay):
    """Raises the signal twice, `delay` calls and returns after the first of `weights` has changed."""
    old, events = [weight.detach().numpy().copy() for weight in weights], count()
    arrays = [weight.detach().numpy() for weight in weights]

    def profile(*_):
        has_changed = False
        for before, now in zip(old, arrays, strict=True):
            has_changed = has_changed or bool((before != now).any())
        if has_changed and next(events) == delay:
            signal.raise_signal(number)
            signal.raise_signal(number)

    leave_frame_alone(profile)
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


class Counting(torch.optim.Optimizer):
    """Its counter is assigned after the graph."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1, "count": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        for weight in group["params"]:
            self.state[weight]["sum"] = self.state[weight].get("sum", 0) + weight.grad
            weight.sub_(self.state[weight]["sum"] / group["count"], alpha=group["lr"])


def state_of(made):
    return snapshot(made.state() | {"count": made.optimizer.param_groups[0].get("count")})


def whole_step(made, prepare):
    def step():
        made.model(*DATA).backward()
        made.optimizer.step()
        if made.scheduler:
            made.scheduler.step()
        made.optimizer.zero_grad()

    return prepare(step)


def optimizer_alone(made, prepare):
    made.model(*DATA).backward()
    return prepare(made.optimizer).step


@pytest.mark.parametrize(
    ("form", "optimizer", "number", "handler"),
    [
        (whole_step, torch.optim.AdamW, signal.SIGINT, signal.default_int_handler),
        (whole_step, Counting, signal.SIGTERM, stop),
        (optimizer_alone, Counting, signal.SIGINT, signal.default_int_handler),
        (optimizer_alone, torch.optim.Adafactor, signal.SIGTERM, stop),
    ],
)
@pytest.mark.filterwarnings("ignore:lowtide. the optimizer runs as written")
def test_a_signal_during_an_update_waits_for_its_end(form, optimizer, number, handler):
    eager, lean = (trainer(optimizer, None if optimizer is Counting else decaying) for _ in range(2))
    eager_step = form(eager, lambda target: target)
    step = form(lean, lambda target: lowtide.apply_passes(target, executor="aten"))
    for _ in range(3):
        eager_step(), step()
    usual = signal.signal(number, handler)
    try:
        for delay in (0, 5, 20):
            eager_step()
            with pytest.raises((KeyboardInterrupt, Stopped)), signalled(number, list(lean.model.parameters()), delay):
                step()
            assert signal.getsignal(number) is handler
            got, wanted = state_of(lean), state_of(eager)
            assert got.keys() == wanted.keys()
            for name, value in wanted.items():
                if isinstance(value, torch.Tensor):
                    torch.testing.assert_close(got[name], value)
                else:
                    assert got[name] == value, name
    finally:
        signal.signal(number, usual)


def test_a_signal_does_not_wait_for_the_code_after_a_graph_break():
    made, reached = trainer(), []

    @lowtide.apply_passes(executor="aten")
    def step(x, y):
        made.model(x, y).backward()
        made.optimizer.step()
        torch._dynamo.graph_break()
        reached.append(handler_now())

    handler_now = torch.compiler.disable(lambda: signal.getsignal(signal.SIGINT))
    step(*DATA)
    assert reached == [signal.getsignal(signal.SIGINT)]
