"""A step that fails leaves what eager leaves, and its handlers see what they would see in eager.

PYTEST_DONT_REWRITE: pytest's own asserts are graph breaks, which would hide every fault here.
"""

import contextlib
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.execute import generated as kernels
from lowtide.graph import order
from lowtide.measure.meter import working_bytes
from lowtide.measure.results import snapshot
from lowtide.passes import schedule
from tests.scenarios import assert_plays_like_eager, outcome
from tests.training import Deep, batch, compiled, decaying, fired, reasons, trainer, usual_step

pytestmark = pytest.mark.filterwarnings("ignore:.*for its handler")

CLASSES = 32
PLAIN_SGD = partial(torch.optim.SGD, lr=0.1)  # it has no state, and so compiles once


class Tagger(nn.Module):
    """It has a look-up, running statistics, a running average and a draw, all ahead of its loss."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(CLASSES, 8), nn.BatchNorm1d(8), nn.Linear(8, CLASSES)
        self.average = nn.Buffer(torch.ones(8))

    def forward(self, tokens, labels):
        hidden = self.norm(self.table(tokens))
        self.average.mul_(0.9).add_(hidden.detach().square().mean(0))
        return F.cross_entropy(self.head(F.dropout(hidden, 0.25)), labels)


@torch.library.custom_op("lowtide_tests::finite", mutates_args=())
def finite(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.isfinite().all():
        raise FloatingPointError("not finite")
    return tensor.clone()


finite.register_fake(torch.empty_like)
finite.register_autograd(lambda _, gradient: finite(gradient))


def calls(faults):
    """A good call between faulty ones. The first finds the optimizer without state."""
    for index, fault in enumerate([*faults.split(), None, *faults.split()]):
        tokens, labels = torch.randint(CLASSES, (2, 6), generator=torch.Generator().manual_seed(index))
        scale = torch.tensor(math.nan if fault == "scale" else 1.0)
        if fault in ("label", "token"):
            {"label": labels, "token": tokens}[fault][2] = CLASSES
        yield tokens, labels, scale


def training(step, fault="scale", optimizer=PLAIN_SGD):
    def scenario(prepare):
        t, run = trainer(optimizer, decaying, Tagger), prepare(step)
        observe = lambda result: snapshot([result, t.state(), dict(t.model.named_buffers())])  # noqa: E731
        return [observe(outcome(run, t, *call)) for call in calls(fault)]

    return scenario


def update(t):
    t.optimizer.step()
    t.scheduler.step()
    t.optimizer.zero_grad()


def python_assert(loss):
    assert torch.isfinite(loss), "the loss is not finite"


def assert_on_a_number(loss):
    assert loss.item() < 1e6


def formatted_assert(loss):
    assert torch.isfinite(loss), f"the loss is {loss}"


CHECKS = {
    "assert": python_assert,
    "number": assert_on_a_number,
    "formatted": formatted_assert,
    "_assert": lambda loss: torch._assert(loss.isfinite(), "not finite"),
    "_assert_async": lambda loss: torch._assert_async(loss.isfinite(), "not finite"),
    "_assert_async bare": lambda loss: torch._assert_async(loss.isfinite()),
    "_check": lambda loss: torch._check(loss.isfinite().item()),
    "_check_value": lambda loss: torch._check_value(loss.item() < 1e6),
    "division": lambda loss: 1 / loss.isfinite().sum().item(),
    "conversion": lambda loss: int(loss.item()),
    "custom op": lambda loss: finite(loss.detach()) * 0,
    "unused custom op": lambda loss: [finite(loss.detach())].clear(),
    "cholesky": lambda loss: torch.linalg.cholesky(loss.detach().nan_to_num(-1).view(1, 1)),
}


def checked_before_backward(check, t, tokens, labels, scale):
    t.log["calls"] = t.log.get("calls", 0) + 1
    loss = t.model(tokens, labels) * scale * (1 + random.random())
    t.log["checked"] = check(loss)
    loss.backward()
    update(t)
    return loss.detach()


@pytest.mark.parametrize("check", CHECKS)
def test_a_check_on_the_loss(check):
    optimizer = torch.optim.AdamW if check == "assert" else PLAIN_SGD
    assert_plays_like_eager(training(partial(checked_before_backward, CHECKS[check]), optimizer=optimizer))


def checked_after_backward(t, tokens, labels, scale):
    t.optimizer.zero_grad()
    (t.model(tokens, labels) * scale).backward()
    assert t.model.table.weight.grad.isfinite().all()
    update(t)


def clipped_with_a_check(t, tokens, labels, scale):
    t.optimizer.zero_grad()
    (t.model(tokens, labels) * scale).backward()
    nn.utils.clip_grad_norm_(t.model.parameters(), 1.0, error_if_nonfinite=True)
    update(t)


def checked_after_the_update(t, tokens, labels, scale):
    loss = t.model(tokens, labels)
    loss.backward()
    update(t)
    assert (loss * scale).isfinite()
    t.log["done"] = t.log.get("done", 0) + 1


def weights_checked_after_the_update(t, tokens, labels, scale):
    t.model(tokens, labels).backward()
    update(t)
    for weight in t.model.parameters():
        assert (weight * scale).isfinite().all()


def cleared_after_the_check(t, tokens, labels, scale):
    loss = t.model(tokens, labels) * scale
    assert loss.isfinite()
    t.optimizer.zero_grad()
    loss.backward()
    t.optimizer.step()


def checked_after_a_break(t, tokens, labels, scale, *rest, weight=2, **more):
    t.log["calls"] = t.log.get("calls", 0) + 1
    tokens = tokens.flip(0)
    torch._dynamo.graph_break()
    with torch.enable_grad():
        loss = t.model(tokens, labels) * (lambda: scale * weight)()
        assert loss.isfinite()
    del tokens
    loss.backward()
    update(t)


def failing_in_backward(t, tokens, labels, scale):
    t.optimizer.zero_grad()
    hidden = finite(t.model.table(tokens))
    F.cross_entropy(t.model.head(hidden), labels).backward(scale)
    update(t)


@pytest.mark.parametrize(
    "step",
    [
        checked_after_backward,
        clipped_with_a_check,
        checked_after_the_update,
        weights_checked_after_the_update,
        cleared_after_the_check,
        checked_after_a_break,
    ],
)
def test_a_check_anywhere_in_the_step(step):
    assert_plays_like_eager(training(step))


def test_an_op_that_fails_in_backward_finds_no_weight_updated():
    def scenario(prepare):
        # Which gradients eager has stored by then is up to its engine.
        observed = training(failing_in_backward)(prepare)
        return [{name: value for name, value in each.items() if "gradients" not in name} for each in observed]

    assert_plays_like_eager(scenario)


def plain(t, tokens, labels, scale):
    t.model(tokens, labels).backward()
    update(t)


def caught(t, tokens, labels, scale):
    try:
        loss = t.model(tokens, labels) * scale
        assert loss.isfinite()
        loss.backward()
    except (IndexError, AssertionError) as error:
        t.log["caught"] = type(error).__name__
        t.optimizer.zero_grad()
        return None
    else:
        update(t)
    return loss.detach()


def finalised(t, tokens, labels, scale):
    t.log["busy"] = True
    try:
        plain(t, tokens, labels, scale)
    finally:
        t.log["ends"] = t.log.get("ends", 0) + 1
        t.log["busy"] = False


def suppressed(t, tokens, labels, scale):
    with contextlib.suppress(IndexError):
        plain(t, tokens, labels, scale)
    return t.model.head.weight.detach().sum()


@contextlib.contextmanager
def translating():
    try:
        yield
    except IndexError as error:
        raise LookupError from error


def translated(t, tokens, labels, scale):
    with translating():
        plain(t, tokens, labels, scale)


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        (plain, "label"),
        (caught, "token"),
        (caught, "scale"),
        (finalised, "label"),
        (suppressed, "label"),
        (translated, "token"),
    ],
)
def test_handlers_run_and_see_eagers_state(step, fault):
    assert_plays_like_eager(training(step, fault))


def test_a_failed_first_step_leaves_no_optimizer_state_for_its_handler():
    def step(t, tokens, labels, scale):
        try:
            plain(t, tokens, labels, scale)
        except IndexError:
            t.log["entries"] = len(t.optimizer.state)

    assert_plays_like_eager(training(step, "label", torch.optim.AdamW))


def test_generated_kernels_keep_the_order():
    assert_plays_like_eager(training(caught, "scale label token"), executor="inductor")


def test_under_a_byte_budget_what_a_failed_step_calls_is_still_rewritten():
    model, tokens = nn.Linear(8, 4096), torch.randint(4096, (512,))
    loss_of = lambda x: F.cross_entropy(model(x), tokens)  # noqa: E731

    @partial(compiled, budget="2MiB")
    def step(x):
        loss = loss_of(x)
        assert loss.isfinite()
        loss.backward()

    x = torch.full((512, 8), math.nan)
    assert outcome(step, x) == "AssertionError"
    assert working_bytes(lambda: outcome(step, x)) < 2 << 20


@pytest.mark.parametrize("after_a_break", [False, True])
def test_a_batch_of_the_wrong_shape_reaches_the_handler_and_later_ones_are_rewritten(after_a_break):
    def step(t, x, y):
        if after_a_break:
            torch._dynamo.graph_break()
        try:
            return usual_step(t, x, y).detach()
        except RuntimeError:
            t.log["skipped"] = True

    def scenario(prepare):
        t, run = trainer(), prepare(step)
        results = [run(t, *batch(width=width)) for width in (5, 32)]
        assert run is step or "schedule" in fired(lowtide.explain(run, t, *batch()))
        return results, t.state()

    assert_plays_like_eager(scenario)


def test_a_graph_of_another_backend_is_not_run_twice():
    count = torch.zeros(())
    inner = torch.compile(lambda x: (count.add_(1), x[torch.tensor([5]) + x.long()]), backend="eager")
    assert outcome(compiled(torch.compiler.disable(inner, recursive=False)), torch.ones(1)) == "IndexError"
    assert count == 1


def test_a_module_has_handlers_and_buffers_too():
    class Lenient(Tagger):
        def forward(self, tokens, labels):
            try:
                return super().forward(tokens, labels)
            except IndexError:
                return super().forward(tokens, labels.clamp(max=CLASSES - 1))

    def scenario(prepare):
        model = prepare(Lenient())
        for tokens, labels, _ in calls("label"):
            model(tokens, labels).backward()
        return model.state_dict(), [weight.grad for weight in model.parameters()]

    assert_plays_like_eager(scenario)


def test_a_graph_that_is_not_rewritten_keeps_its_handlers():
    def scenario(prepare):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("lowtide.capture.backend.read_joint", lambda *args, **kwargs: 1 / 0)
            return training(caught, "label")(prepare)

    with pytest.warns(lowtide.LowtideWarning):
        assert_plays_like_eager(scenario, strict=False)


def guarded(t, x, y):
    try:
        loss = t.model(x, y)
        assert loss.isfinite()
        loss.backward()
        t.optimizer.step()
        assert loss > 0
    finally:
        t.optimizer.zero_grad()


def cleared_between(t, x, y):
    loss = t.model(x, y)
    t.optimizer.zero_grad()
    loss.backward()
    t.optimizer.step()


def layers_at_peak(step):
    t, run, data = trainer(model=Deep), compiled(step), batch(width=256, rows=4)
    for _ in range(2):
        run(t, *data)
    return working_bytes(lambda: run(t, *data)) / Deep.LAYER_BYTES, lowtide.explain(run, t, *data)


@pytest.mark.parametrize(("step", "most"), [(guarded, 1.5), (cleared_between, 0.5)])
def test_checks_and_handlers_cost_no_memory(step, most):
    peak, report = layers_at_peak(step)
    assert peak < most
    assert len(report.plans) == 1
    assert "schedule" in fired(report)


def test_explain_says_when_updates_wait_for_a_check():
    def step(t, x, y):
        t.model(x, y).backward()
        assert t.model.layers[0].weight.grad.isfinite().all()
        t.optimizer.step()
        t.optimizer.zero_grad()

    assert "wait for a check" in reasons(layers_at_peak(step)[1], "schedule")


def test_a_check_on_the_new_weights_needs_no_second_copy_of_them():
    def step(t, x, y):
        usual_step(t, x, y)
        for weight in t.model.parameters():
            assert weight.isfinite().all()

    assert layers_at_peak(step)[0] < 2.5


def test_the_verifier_stops_a_write_ahead_of_a_check(monkeypatch):
    for module in (order, schedule):
        monkeypatch.setattr(module, "is_check", lambda op: False)
    with pytest.raises(lowtide.LowtideError, match="ahead of a check"):
        layers_at_peak(guarded)


def test_an_error_that_only_the_graph_raises_is_not_hidden(monkeypatch):
    monkeypatch.setattr(kernels.Kernels, "__call__", lambda *args: 1 / 0)
    monkeypatch.setattr(kernels.Kernels, "footprint", lambda *args: None)
    function, x = lambda x: x.sin().cos().exp(), torch.randn(64)
    with pytest.raises(lowtide.LowtideError, match="ZeroDivisionError"):
        lowtide.apply_passes(function, strict=True)(x)
    with pytest.warns(lowtide.LowtideWarning, match="ZeroDivisionError"):
        assert torch.equal(lowtide.apply_passes(function)(x), function(x))
