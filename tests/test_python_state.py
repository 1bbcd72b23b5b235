"""Python state that a step changes under one name and reads under another, and state that grows with every call."""

import collections
import itertools
import sys
import types
import weakref
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import lowtide
from tests.scenarios import assert_plays_like_eager
from tests.training import Net, batch, compilations, compiled, decaying, reasons, trainer, usual_step

COUNT = 0


class Plain:
    count = 0


class Borg:
    def __init__(self, state):
        self.__dict__ = state


def twins():
    state = {"count": 0}
    a, b = Borg(state), Borg(state)
    return lambda value: setattr(a, "count", value), lambda: b.count


def twins_that_both_write():
    state = {"count": 0}
    a, b = Borg(state), Borg(state)

    def write(value):
        b.count = -1
        a.count = value

    return write, lambda: b.count + a.count


def dict_then_object():
    state = {"count": 0}
    a = Borg(state)
    return lambda value: state.update(count=value), lambda: a.count


def object_then_dict():
    state = {"count": 0}
    a = Borg(state)
    return lambda value: setattr(a, "count", value), lambda: state["count"]


def vars_then_object():
    a = Borg({"count": 0})
    return lambda value: vars(a).__setitem__("count", value), lambda: a.count


def modules_with_one_dict():
    a, b = nn.Identity(), nn.Identity()
    a.count, b.__dict__ = 0, a.__dict__
    return lambda value: setattr(a, "count", value), lambda: b.count


def class_then_instance():
    kind = type("Kind", (), {"count": 0})
    instance = kind()
    return lambda value: setattr(kind, "count", value), lambda: instance.count


def class_then_subclass():
    kind = type("Kind", (), {"count": 0})
    child = type("Child", (kind,), {})
    return lambda value: setattr(kind, "count", value), lambda: child.count


def set_global(value):
    global COUNT
    COUNT = value


def module_then_global():
    set_global(0)
    this = sys.modules[__name__]
    return lambda value: setattr(this, "COUNT", value), lambda: COUNT


def global_then_module():
    set_global(0)
    this = sys.modules[__name__]
    return set_global, lambda: this.COUNT


def globals_then_global():
    set_global(0)
    names = globals()
    return lambda value: names.__setitem__("COUNT", value), lambda: COUNT


def global_then_globals():
    set_global(0)
    names = globals()
    return set_global, lambda: names["COUNT"]


def shared_cell():
    count = 0

    def write(value):
        nonlocal count
        count = value

    return write, lambda: count


def dict_then_view():
    state = {"count": 0}
    view = state.values()
    return lambda value: state.update(count=value), lambda: sum(view)


def dict_then_keys():
    state = {}
    view = state.keys()
    return lambda value: state.update({value: 0}), lambda: len(view)


def dict_then_proxy():
    state = {"count": 0}
    view = types.MappingProxyType(state)
    return lambda value: state.update(count=value), lambda: view["count"]


def object_then_weak_proxy():
    a = Plain()
    proxy = weakref.proxy(a)
    return lambda value: setattr(a, "count", value), lambda: proxy.count


def object_then_weak_reference():
    a = Plain()
    reference = weakref.ref(a)
    return lambda value: setattr(a, "count", value), lambda: reference().count


def dict_then_bound_method():
    state = {"count": 0}
    get = state.get
    return lambda value: state.update(count=value), lambda: get("count")


ALIASES = [
    twins,
    twins_that_both_write,
    dict_then_object,
    object_then_dict,
    vars_then_object,
    modules_with_one_dict,
    class_then_instance,
    class_then_subclass,
    module_then_global,
    global_then_module,
    globals_then_global,
    global_then_globals,
    shared_cell,
    dict_then_view,
    dict_then_keys,
    dict_then_proxy,
    object_then_weak_proxy,
    object_then_weak_reference,
    dict_then_bound_method,
]


@pytest.mark.parametrize("reads_first", [False, True])
@pytest.mark.parametrize("alias", ALIASES)
def test_a_change_is_seen_under_every_name(alias, reads_first):
    def scenario(prepare):
        write, read = alias()

        @prepare
        def step(x, value):
            before = x * read() if reads_first else x + 1
            write(value)
            return before, x * read()

        return [(step(torch.ones(1), value), read()) for value in (3, 5)]

    assert_plays_like_eager(scenario)


@pytest.mark.parametrize("make", [Plain, lambda: Borg({"count": 0})])
@pytest.mark.parametrize("shared_first", [False, True])
def test_arguments_that_are_one_object_only_in_some_calls(make, shared_first):
    def scenario(prepare):
        @prepare
        def step(x, a, b):
            a.count = 7
            return x * b.count

        def call(shared):
            a, b = make(), make()
            if shared and isinstance(a, Borg):
                b.__dict__ = a.__dict__
            return step(torch.ones(1), a, a if shared and isinstance(a, Plain) else b)

        return call(shared_first), call(not shared_first)

    assert_plays_like_eager(scenario)


def test_accumulation_under_accelerate():
    accelerate = pytest.importorskip("accelerate")

    def scenario(prepare):
        accelerator, t = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3), trainer(scheduler=decaying)
        model, optimizer, scheduler = accelerator.prepare(t.model, t.optimizer, t.scheduler)

        @prepare
        def step(x, y):
            with accelerator.accumulate(model):
                accelerator.backward(model(x, y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

        history = [(step(*batch(index)), model.down.weight.detach().clone()) for index in range(7)]
        return history, t.state()

    assert_plays_like_eager(scenario)


def test_objects_with_one_dict_stay_in_one_graph():
    write, read = twins_that_both_write()
    report = lowtide.explain(compiled(lambda x: (write(3), x.sin() * read())), torch.ones(1))
    assert (len(report.plans), reasons(report, "capture")) == (1, "")


def old_rate(t, rate):
    old = t.optimizer.param_groups[0]["lr"], t.scheduler.last_epoch
    t.log["epoch"] = t.scheduler.last_epoch
    return lambda: old


def view_of_rate(t, rate):
    view = rate.view(1)
    return lambda: view * 1


AFTER_THE_SCHEDULE = {
    "tensor": lambda t, rate: rate.clone,
    "item": lambda t, rate: lambda: rate.item(),
    "in a list": lambda t, rate: lambda rates=[rate]: torch.stack(rates),
    "view": view_of_rate,
    "write": lambda t, rate: lambda: rate.mul_(0.5).clone(),
    "inner scheduler": lambda t, rate: lambda: t.log["inner"].last_epoch,
    "old values": old_rate,
}


@pytest.mark.parametrize("name", AFTER_THE_SCHEDULE)
def test_what_a_scheduler_changes_is_read_as_in_eager(name):
    def scenario(prepare):
        rate = torch.tensor(0.1)
        t = trainer(partial(torch.optim.SGD, lr=0.1 if name == "old values" else rate))
        t.log["inner"] = decaying(t.optimizer)
        t.scheduler = lr_scheduler.ChainedScheduler([t.log["inner"]]) if "inner" in name else t.log["inner"]

        @prepare
        def step(x, y):
            read = AFTER_THE_SCHEDULE[name](t, rate)
            usual_step(t, x, y)
            return read()

        return [step(*batch(index)) for index in range(2)], t.model.state_dict(), t.log.get("epoch")

    assert_plays_like_eager(scenario)


def test_a_schedule_of_the_users_may_change_anything():
    class Annealing(lr_scheduler.ExponentialLR):
        def step(self):
            super().step()
            self.optimizer.model.temperature *= 0.5

    def scenario(prepare):
        t = trainer()
        t.optimizer.model, t.model.temperature = t.model, 1.0
        t.scheduler = Annealing(t.optimizer, 0.9)
        step = prepare(lambda x, y: usual_step(t, x, y).detach() * t.model.temperature)
        return [step(*batch(index)) for index in range(2)]

    assert_plays_like_eager(scenario)


def test_a_schedule_that_only_reads_ends_no_graph():
    t = trainer()
    t.log["warm-up"] = 4
    t.scheduler = lr_scheduler.LambdaLR(t.optimizer, lambda index: min(1, index / t.log.get("warm-up")))
    report = lowtide.explain(compiled(lambda x, y: usual_step(t, x, y) * t.log["warm-up"]), *batch())
    assert not reasons(report, "capture")


@dataclass
class Entry:
    loss: float


class Logger(nn.Module):
    def __init__(self):
        super().__init__()
        self.history, self.by_name, self.by_step = [], collections.defaultdict(list), {}
        self.window, self.queue, self.seen = collections.deque(maxlen=3), collections.deque(), set()
        self.steps, self.total, self.ticks = 0, 0.0, itertools.count()

    def state(self):
        return [
            list(self.history),
            dict(self.by_name),
            self.by_step,
            [*self.window, *self.queue, *self.seen],
            self.steps,
            self.total,
        ]


def counted(log, loss):
    log.steps += 1
    log.total += loss.item()


def keyed(log, loss):
    log.steps += 1
    log.by_step[log.steps] = loss.item()


def averaged(log, loss):
    log.history.append(loss.item())
    log.total = sum(log.history[-3:]) / len(log.history)


def extended(log, loss):
    log.history += [loss.item()]


def rebuilt(log, loss):
    log.history = [*log.history, loss.item()]


def windowed(log, loss):
    log.window.append(loss.item())
    log.total = sum(log.window)


# Each takes the log and the loss. Those of the first kind leave the step whole.
WRITERS = {
    "number": lambda log, loss: log.history.append(loss.item()),
    "tensor": lambda log, loss: log.history.append(loss.detach()),
    "record": lambda log, loss: (log.history.append({"loss": loss.item()}), log.history.append(Entry(loss.item()))),
    "deques": lambda log, loss: (log.window.append(loss.item()), log.queue.appendleft(loss.item())),
    "by name": lambda log, loss: log.by_name["loss"].append(loss.item()),
    "counters": counted,
}
READERS = {
    "keyed": keyed,
    "averaged": averaged,
    "extended": extended,
    "rebuilt": rebuilt,
    "windowed": windowed,
    "count": lambda log, loss: log.seen.add(next(log.ticks)),
}


@pytest.mark.parametrize("name", [*WRITERS, *READERS])
def test_a_growing_log_stops_compiling(name):
    def scenario(prepare):
        model, log, record = Net(4), Logger(), (WRITERS | READERS)[name]

        def step(x, y):
            loss = model(x, y)
            if name in WRITERS:
                record(log, loss)
            loss.backward()
            model.zero_grad()
            if name in READERS:
                record(log, loss)

        run = prepare(step)
        for index in range(8):
            with torch.compiler.set_stance("fail_on_recompile" if index >= 5 else "default"):
                run(*batch(index, width=4))
        if run is not step and name in WRITERS:
            assert not reasons(lowtide.explain(run, *batch(width=4)), "capture")
        return log.state()

    assert_plays_like_eager(scenario)


def test_appending_costs_no_second_compilation():
    history, before = [], compilations()
    step = compiled(lambda x: history.append(x.sum().item()))
    for index in range(3):
        step(torch.ones(2) * index)
    assert (history, compilations() - before) == ([0, 2, 4], 1)


def test_a_list_that_is_filled_and_read_in_each_call_stays_in_the_graph():
    features = []

    def function(x):
        features.append(x.sin())
        features.append(features[0].cos())
        total = torch.stack(features).sum()
        features.clear()
        return total

    x, run = torch.ones(2), compiled(function)
    assert [run(x) for _ in range(3)] == [function(x)] * 3
    assert not reasons(lowtide.explain(run, x), "capture")


def test_a_module_may_count_and_log_its_calls():
    class Counting(Logger):
        def forward(self, x):
            self.steps += 1
            self.history.append(x.detach().sum())
            return x * self.steps

    model, before = compiled(Counting()), compilations()
    assert [model(torch.ones(())).item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    assert (len(model.history), compilations() - before) == (6, 2)
