"""An update that reads its tensors is compiled between the reads, and its Python cannot tell that ops waited."""

import ctypes
import inspect
import math
import signal
import sys
from functools import partial

import pytest
import torch
from torch import nn

import lowtide
from golden.optimizers import Distance
from lowtide.capture.stretches.programs import Programs
from lowtide.measure.meter import working_bytes
from tests.test_changing_numbers import assert_steps_like_eager, stepped
from tests.test_optimizer import closure_step, peak_in_weights, with_gradients
from tests.training import assert_trains_like_eager, compiled, decaying, reasons, usual_step

pytestmark = pytest.mark.filterwarnings("error::lowtide.LowtideWarning")


@pytest.mark.parametrize(
    ("step", "only_optimizer"),
    [(usual_step, True), (closure_step, True), (usual_step, False)],
    ids=["alone", "with a closure", "in a whole step"],
)
def test_both_sides_of_a_read_are_rewritten(step, only_optimizer):
    count, report = assert_trains_like_eager(
        step, only_optimizer=only_optimizer, optimizer=Distance, scheduler=decaying, steps=4
    )
    assert count <= 9  # three for each shape of matrix, and the rest of a whole step
    if step is usual_step:
        assert len(report.plans) >= 5
        (refusal,) = (each for each in report.refusals if "in stretches" in each.reason)
        assert "golden/optimizers.py" in refusal.source


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_whole_step_leaves_its_optimizer_as_it_was(has_its_own, uncompiled):
    made, _ = with_gradients(Distance, count=1)
    before = dict(vars(compiled(made) if has_its_own else made))
    step = compiled(lambda: made.step())
    for _ in range(2):
        uncompiled.clear()
        step()
        assert uncompiled
        assert vars(made).get("step") is before.get("step")


def test_equal_weights_share_their_graphs_and_take_less_than_eager():
    eager, _ = with_gradients(Distance)
    made, _ = with_gradients(Distance)
    assert peak_in_weights(compiled(made).step) < 0.7 * peak_in_weights(eager.step)


def test_narrow_weights_run_as_written(uncompiled):
    weights = [nn.Parameter(torch.randn(size)) for size in (8, 8, 256)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    compiled(Distance(weights)).step()
    assert {layout.shape for program in uncompiled for _, layout in program.inputs} == {(256,)}


def after_a_read(rule):
    def reading(p, lr, t, state):
        if p.grad.norm() > 0:
            rule(p, lr, t, state)

    return reading


@pytest.fixture
def uncompiled(monkeypatch):
    """The ops still wait. Returns the stretches that have run."""
    programs, run = [], Programs.run
    monkeypatch.setattr("lowtide.capture.stretches.programs.compile_function", lambda function, _: function)
    monkeypatch.setattr(Programs, "run", lambda self, *args: programs.append(args[0]) or run(self, *args))
    return programs


def keeps_results_and_views(p, lr, t, state):
    state["flat"] = (p.grad * lr).t().reshape(-1)[1:]
    state["rows"] = (p + 1).unbind()[2]
    state["flat"].mul_(2)
    p.data = p.data - state["rows"]
    p.grad = p.grad * 0.5
    state["shared"] = nn.Parameter(p * 2, requires_grad=False)
    state["shared"].add_(1)


def reads_without_an_op(p, lr, t, state):
    p.mul_(0.9)
    state["list"] = sum((p * 2)[0].tolist())
    state["packed"] = torch.tensor([p.mul_(0.9).sum(), p.mean()])
    state["legacy"] = torch.Tensor([p.mul_(0.9).sum(), p.mean()])
    assert "nan" not in str(p * 2)
    state["array"] = float((p * 3).numpy().sum())
    p.mul_(0.9)


def edits_through_numpy(p, lr, t, state):
    array = p.detach().numpy()
    p.mul_(0.5)
    array += 1
    p.mul_(0.5)


def handles_an_error(p, lr, t, state):
    for fail in (lambda: torch.linalg.cholesky(p * 0), lambda: p + p[:3, :3], lambda: p.long() // (p * 0).long()):
        try:
            p.mul_(0.9)
            fail()
        except RuntimeError:
            p.add_(1)


def draws(p, lr, t, state):
    p.mul_(0.9).add_(torch.randn_like(p).mul_(lr)).add_(torch.empty_like(p).uniform_())


def overlaps(p, lr, t, state):
    halves = state.setdefault("halves", list(torch.ones(2, *p.shape).unbind()))
    torch._foreach_mul_(halves, 0.9)
    halves[0].add_(p.grad)
    p.sub_(halves[1] + halves[0], alpha=lr)


def differentiates(p, lr, t, state):
    p.mul_(0.9)
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(p.sin().sum(), p)
    p.sub_(slope * lr)


def under_other_modes(p, lr, t, state):
    with torch.autocast("cpu"):
        product = p.grad @ p.grad
    with torch.inference_mode():
        p.sub_(product.reshape(-1).float().view_as(p) * lr)


RULES = [keeps_results_and_views, reads_without_an_op, edits_through_numpy, handles_an_error, draws, overlaps]


@pytest.mark.parametrize("rule", [*RULES, differentiates, under_other_modes])
def test_python_cannot_tell_that_ops_wait(rule, uncompiled):
    assert_steps_like_eager(after_a_read(rule), steps=3, count=2)
    assert uncompiled


def test_kept_results_and_views_come_out_of_a_compiled_stretch():
    count, _ = assert_steps_like_eager(after_a_read(keeps_results_and_views), steps=3)
    assert count > 0


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("way", ["directly", "partial", "map"])
def test_an_extension_sees_the_ops_before_it(monkeypatch, way):
    seen, summing = [], partial(math.fsum)
    monkeypatch.setattr(math.fsum, "__module__", "an_extension")
    extension = math.fsum
    total = {
        "directly": lambda numbers: extension(numbers),
        "partial": lambda numbers: summing(numbers),
        "map": lambda numbers: next(map(extension, [numbers])),
    }[way]

    def rule(p, lr, t, state):
        p.fill_(t)
        seen.append(total(memory[p]) / p.numel())

    def prepare(optimizer):
        (weight,) = optimizer.param_groups[0]["params"]
        memory[weight] = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
        return compiled(optimizer)

    memory = {}
    stepped(after_a_read(rule), prepare, steps=3)
    assert seen == [1, 2, 3]


@pytest.mark.usefixtures("uncompiled")
def test_ops_before_an_error_have_run():
    def rule(p, lr, t, state):
        p.fill_(3)
        raise KeyError(p)

    with pytest.raises(KeyError) as raised:
        stepped(after_a_read(rule), compiled)
    assert raised.value.args[0].eq(3).all()
    assert sys.getprofile() is None


@pytest.mark.usefixtures("uncompiled")
def test_replaced_state_is_freed_as_the_update_goes():
    def rule(p, lr, t, state):
        if p is first[0] and p.norm() < 0:
            return
        state["average"] = state.get("average", p).mul(0.9)
        p.data = p.data.add(state["average"], alpha=lr)

    def prepare(wrap, optimizer):
        first[:] = optimizer.param_groups[0]["params"]
        return wrap(optimizer)

    first = []
    eager = stepped(rule, partial(prepare, lambda optimizer: optimizer), steps=2, width=128, count=6)
    limit = working_bytes(eager.step)
    ours = stepped(rule, partial(prepare, compiled), steps=2, width=128, count=6)
    assert working_bytes(ours.step) <= limit + 64


def test_a_signal_waits_for_the_last_stretch(request):
    # A job in the background starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))

    def rule(p, lr, t, state):
        signal.raise_signal(signal.SIGINT)
        p.zero_().add_(t)
        seen.append(p)

    seen = []
    with pytest.raises(KeyboardInterrupt):
        stepped(after_a_read(rule), compiled, count=3)
    assert [weight.eq(1).all() for weight in seen] == [True] * 3


def test_a_number_that_needs_a_constant_leads_to_stretches():
    def rule(p, lr, t, state):
        p.sub_(p.grad * p.grad, alpha=sum(lr**power for power in range(1, t + 1)))

    count, optimizer = assert_steps_like_eager(rule, steps=8)
    assert count <= 4
    assert "in stretches" in reasons(lowtide.explain(optimizer), "capture")


def test_ops_that_keep_changing_run_as_written_and_their_line_is_named():
    def rule(p, lr, t, state):
        p.mul_(0.9)
        p.add_(p.grad.roll(t), alpha=lr)

    line = inspect.getsourcelines(rule)[1] + 2
    with pytest.warns(lowtide.LowtideWarning, match=rf"keep changing.*test_stretches.py:{line}\b"):
        count, _ = assert_steps_like_eager(after_a_read(rule), steps=12)
    assert count == 2
