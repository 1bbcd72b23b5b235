"""A whole step as one graph: the usual orders, schedulers, clipping, and what must end the graph."""

import itertools
import math
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.optim import lr_scheduler

import lowtide
from golden.optimizers import Branching, GlobalTrust, Lion, TextbookAdamW
from lowtide.graph.intrinsics import is_fence
from lowtide.measure.meter import working_bytes
from lowtide.measure.results import snapshot
from tests.training import (
    SGD,
    Deep,
    Net,
    assert_trains_like_eager,
    batch,
    compiled,
    decaying,
    fired,
    reasons,
    trainer,
    usual_step,
)


def zero_grad_first(t, x, y):
    t.optimizer.zero_grad()
    loss = t.model(x, y)
    loss.backward()
    t.optimizer.step()
    t.scheduler.step()
    return loss.item()


def zero_grad_between(t, x, y):
    loss = t.model(x, y)
    t.model.zero_grad()
    loss.backward()
    t.optimizer.step()
    t.scheduler.step()
    return loss.detach()


def zeroed_in_place(t, x, y):
    t.model(x, y).backward()
    t.optimizer.step()
    t.optimizer.zero_grad(set_to_none=False)
    t.scheduler.step()


def logged(t, x, y):
    loss = t.model(x, y)
    t.log["total"] = t.log.get("total", 0.0) + loss.item() * len(x)
    t.log["hits"] = t.log.get("hits", 0) + (y > 9).sum().item()
    loss /= 2
    loss.backward()
    t.log["norm"] = t.model.up.weight.grad.norm()
    t.optimizer.step()
    t.scheduler.step()
    t.optimizer.zero_grad()


def with_closure(t, x, y):
    def closure():
        loss = t.model(x, y)
        loss.backward()
        return loss

    loss = t.optimizer.step(closure)
    t.optimizer.zero_grad()
    return loss


def accumulated(t, x, y):
    for xs, ys in zip(x.chunk(2), y.chunk(2), strict=True):
        (t.model(xs, ys) / 2).backward()
        t.log.setdefault(len(t.log), t.model.up.bias.grad)
    t.optimizer.step()
    t.optimizer.zero_grad()
    return t.log.pop(0), t.log.pop(1)


def clipped(clip, t, x, y):
    t.model(x, y).backward()
    norm = clip(t.model.parameters())
    t.optimizer.step()
    t.optimizer.zero_grad()
    return norm


by_norm = partial(clipped, partial(nn.utils.clip_grad_norm_, max_norm=0.5))
by_value = partial(clipped, partial(nn.utils.clip_grad_value_, clip_value=0.02))
ORDERS = [usual_step, zero_grad_first, zero_grad_between, zeroed_in_place, logged, with_closure, accumulated]


@pytest.mark.parametrize("step", ORDERS)
def test_usual_orders_are_one_graph(step):
    count, report = assert_trains_like_eager(step, scheduler=decaying)
    assert count <= 3
    assert len(report.plans) == 1
    assert not reasons(report, "capture")


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, TextbookAdamW])
def test_generated_kernels(optimizer):
    options = {"executor": "inductor"}
    count, report = assert_trains_like_eager(by_norm, optimizer=optimizer, options=options)
    assert (count, len(report.plans)) == (
        2 if optimizer is TextbookAdamW else 1,
        1,
    )  # stock state is made while tracing


def cosine_with_warm_up(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda t: t / 2 if t < 2 else math.cos(t / 9))


@pytest.mark.parametrize(
    "scheduler", [cosine_with_warm_up, partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20)]
)
@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
def test_a_schedule_compiles_at_most_three_times(scheduler):
    count, report = assert_trains_like_eager(optimizer=torch.optim.Adam, scheduler=scheduler, steps=9)
    assert count <= 3
    assert len(report.plans) == 1


@pytest.mark.parametrize(
    "read", [lambda t, group: t.scheduler.get_last_lr()[0], lambda t, group: group["lr"]], ids=["scheduler", "group"]
)
def test_the_new_rate_can_be_read(read):
    def step(t, x, y):
        group = t.optimizer.param_groups[0]
        usual_step(t, x, y)
        return read(t, group)

    assert_trains_like_eager(step, scheduler=decaying)


def test_a_schedule_sees_what_the_step_changed():
    def step(t, x, y):
        t.scheduler.clock["now"] += 1
        return usual_step(t, x, y)

    def scheduler(optimizer):
        clock = {"now": 0}
        made = lr_scheduler.LambdaLR(optimizer, lambda _: 0.5 ** clock["now"])
        made.clock = clock
        return made

    assert_trains_like_eager(step, scheduler=scheduler)


def test_a_plateau_scheduler_gets_the_loss():
    def step(t, x, y):
        loss = t.model(x, y)
        loss.backward()
        t.optimizer.step()
        t.optimizer.zero_grad()
        t.scheduler.step(loss.item())

    assert_trains_like_eager(step, scheduler=partial(lr_scheduler.ReduceLROnPlateau, patience=0))


STEPS = 0


def test_a_global_counter_and_a_rate_set_by_hand():
    def step(t, x, y):
        global STEPS
        STEPS = STEPS % 9 + 1
        for group in t.optimizer.param_groups:
            group["lr"] = 0.1 / math.sqrt(STEPS)
        return usual_step(t, x, y)

    count, report = assert_trains_like_eager(step, steps=9)
    assert count <= 3
    assert len(report.plans) == 1


def test_a_branch_on_the_loss():
    def step(t, x, y):
        loss = t.model(x, y)
        if loss.item() < 3.5:
            loss.backward()
            t.optimizer.step()
            t.optimizer.zero_grad()
        return loss.detach() * loss.item()

    assert_trains_like_eager(step)


def test_backward_after_a_graph_break():
    def step(t, x, y):
        loss = t.model(x, y)
        torch._dynamo.graph_break()
        loss.backward()
        t.optimizer.step()
        t.optimizer.zero_grad()

    assert_trains_like_eager(step, steps=3)


def test_a_sparse_gradient_stays_sparse():
    class Lookup(nn.Embedding):
        def forward(self, x, y):
            return (super().forward(y) * x).square().mean()

    assert_trains_like_eager(model=partial(Lookup, 32, 32, sparse=True), optimizer=torch.optim.SparseAdam, steps=2)


def test_backward_goes_on_through_an_input_that_is_no_longer_a_leaf():
    step, leaf = compiled(lambda x: x.square().sum().backward()), torch.ones(3, requires_grad=True)
    step(torch.ones(3, requires_grad=True))
    step(3 * leaf)
    assert leaf.grad.tolist() == [18, 18, 18]


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_gradient_hook_fires_even_if_added_later(register):
    t, step, calls = trainer(), compiled(usual_step), []
    for _ in range(3):
        step(t, *batch())
    getattr(t.model.up.weight, register)(lambda _: calls.append(1))
    step(t, *batch())
    assert calls == [1]
    assert "hook" in reasons(lowtide.explain(step, t, *batch()), "capture")


def test_step_hooks_fire():
    t, step, calls = trainer(), compiled(usual_step), []
    t.optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    t.optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    step(t, *batch())
    assert calls == ["before", "after"]


def test_an_untraceable_optimizer_is_taken_out_of_the_graph():
    _, report = assert_trains_like_eager(optimizer=Branching)
    assert "in stretches: Data-dependent branching" in reasons(report, "capture")


def test_a_compiled_optimizer_inside_a_compiled_step():
    _, report = assert_trains_like_eager(optimizer=lambda ps: compiled(SGD(ps)), scheduler=decaying)
    assert len(report.plans) == 1


def test_an_average_of_the_weights():
    def step(t, x, y):
        usual_step(t, x, y)
        for name, weight in t.model.named_parameters():
            t.log[name] = 0.9 * t.log.get(name, 0) + 0.1 * weight.detach()

    assert_trains_like_eager(step)


def peak_in_layers(step, optimizer=SGD, **options):
    t, run, data = trainer(optimizer, decaying, Deep), compiled(step, **options), batch(width=256, rows=4)
    for _ in range(2):
        run(t, *data)
    return working_bytes(lambda: run(t, *data)) / Deep.LAYER_BYTES, lowtide.explain(run, t, *data)


@pytest.mark.parametrize(("step", "optimizer"), [(usual_step, torch.optim.AdamW), (by_value, Lion)])
def test_each_gradient_dies_at_its_update(step, optimizer):
    peak, report = peak_in_layers(step, optimizer)
    assert peak < 2.5
    assert "schedule" in fired(report)


def test_gradients_left_behind_are_not_held_twice():
    peak, report = peak_in_layers(zero_grad_first)
    assert peak < 0.5  # above the last step's gradients, which it frees first
    assert "outlive the step" in reasons(report, "schedule")


@pytest.mark.parametrize(("step", "optimizer"), [(by_norm, SGD), (usual_step, GlobalTrust)])
def test_a_global_norm_keeps_gradients_or_their_factors(step, optimizer):
    peak, report = peak_in_layers(step, optimizer, disable=["keep_factors"])
    assert peak > 4
    assert "wait for a number" in reasons(report, "schedule")
    peak, report = peak_in_layers(step, optimizer, budget="min")
    assert peak < 2.5
    assert "keep_factors" in fired(report)


@pytest.mark.parametrize(("limit", "order"), [(0.5, 2), (math.inf, 2), (0.01, math.inf)])
def test_factors_give_eagers_norm_and_weights(limit, order):
    step = partial(clipped, partial(nn.utils.clip_grad_norm_, max_norm=limit, norm_type=order))
    _, report = assert_trains_like_eager(step, model=partial(Net, 32), options={"budget": "min"})
    assert "keep_factors" in fired(report)


def test_factors_larger_than_the_gradient_are_refused():
    t, step = trainer(), compiled(by_norm, budget="min")
    report = lowtide.explain(step, t, *batch(rows=64))
    assert "keep_factors" not in fired(report)
    assert "smaller than its factors" in reasons(report, "keep_factors")


def assert_unchanged(t, before):
    after = snapshot(t.state())
    assert after.keys() == before.keys()
    assert all(torch.equal(x, after[name]) if torch.is_tensor(x) else x == after[name] for name, x in before.items())


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, TextbookAdamW])
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_an_error_in_forward_changes_nothing(optimizer, earlier_steps):
    t, step = trainer(optimizer, decaying), compiled(usual_step)
    for _ in range(earlier_steps):
        step(t, *batch())
    before, (x, y) = snapshot(t.state()), batch()
    with pytest.raises(IndexError) as caught:
        step(t, x, y + 100)
    assert "partly" not in str(caught.value)
    with pytest.raises(RuntimeError):
        step(t, x[:, :5], y)
    assert_unchanged(t, before)


def test_an_error_after_the_first_update_says_so():
    def step(t, x, y, divisor):
        usual_step(t, x, y)
        return torch.histc(t.model.up.weight.detach() / divisor)  # no check foresees its infinite range

    t, run = trainer(), compiled(step)
    with pytest.raises(RuntimeError, match="partly updated"):
        run(t, *batch(), torch.tensor(0))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("optimizer", [TextbookAdamW, partial(torch.optim.AdamW, fused=True)])
def test_grad_scaler_skips_a_step(whole, optimizer):
    def step(t, scaler, x, y):
        scaler.scale(t.model(x, y)).backward()
        scaler.step(t.optimizer)
        scaler.update()
        t.optimizer.zero_grad()

    eager, t, (x, y) = trainer(optimizer), trainer(optimizer), batch()
    run = compiled(step) if whole else compiled(t.optimizer) and step
    eager_scaler, scaler = torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu")
    for _ in range(2):
        step(eager, eager_scaler, x, y)
        run(t, scaler, x, y)
    torch.testing.assert_close(t.model.up.weight, eager.model.up.weight)
    before = snapshot(t.state())
    run(t, scaler, x * math.inf, y)
    assert_unchanged(t, before)
    assert scaler.get_scale() == eager_scaler.get_scale() / 2


def test_as_a_method_and_applied_twice():
    class Loop:
        t = trainer()

        @lowtide.apply_passes(executor="aten", disable=["schedule"])
        def step(self, x, y):
            """One step."""
            return usual_step(self.t, x, y)

    assert (Loop.step.__name__, Loop.step.__doc__) == ("step", "One step.")
    assert "schedule" not in fired(lowtide.explain(Loop().step, *batch()))
    assert "schedule" in fired(lowtide.explain(compiled(Loop.step), Loop(), *batch()))


def test_other_compilations_are_as_before():
    """Plain Dynamo ends its graph at `zero_grad`, on this thread afterwards and on another one meanwhile."""

    def breaks_at_zero_grad():
        counters["graph_break"].clear()
        torch.compile(lambda t: t.optimizer.zero_grad(), backend="eager")(trainer())
        seen.append(bool(counters["graph_break"]))

    @torch.compiler.disable
    def meanwhile():
        thread = threading.Thread(target=breaks_at_zero_grad)
        thread.start()
        thread.join()

    seen = []
    compiled(lambda: meanwhile())()
    torch.compiler.reset()
    breaks_at_zero_grad()
    assert seen == [True, True]


def test_clipping_uses_eagers_own_norm():
    """ATen's norm of this many elements is off in the fifth digit, and eager's updates follow it."""
    weight, other = torch.nn.Parameter(torch.zeros(2000, 2000)), torch.nn.Parameter(torch.zeros(()))

    def norm_of(x):
        ((x @ weight).sum() + other).backward()
        norm = torch.nn.utils.clip_grad_norm_([weight, other], 1.0)
        gradient, weight.grad, other.grad = weight.grad, None, None
        return norm, gradient

    x = torch.rand(1, 2000)
    torch.testing.assert_close(lowtide.apply_passes(norm_of, strict=True)(x), norm_of(x), rtol=1e-6, atol=0)


def test_many_small_updates_run_in_batches_of_four():
    class Gains(Deep):
        def __init__(self):
            super().__init__(6)
            self.gains = torch.nn.ParameterList(1 + torch.randn(256) / 9 for _ in range(14))

        def forward(self, x, y):
            for index in range(len(self.gains)):
                x = x * self.gains[index]
            return super().forward(x, y)

    options = {"budget": "min", "disable": ["recompute"]}  # which would make the updates unlike
    _, report = assert_trains_like_eager(model=Gains, width=256, steps=2, options=options)
    graph = report.plans[0].graph
    fenced = [list(ops) for at_fence, ops in itertools.groupby(graph.ops, is_fence) if not at_fence]
    gains = {value for value in graph.inputs if value.shape == (256,)}
    written = [gains & {graph.root(value) for op in ops for value in op.writes} for ops in fenced]
    assert [len(each) for each in written if each] == [8, 8, 8, 4]  # each gain and its momentum
