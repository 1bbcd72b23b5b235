"""`apply_passes(optimizer)`: every usual spelling, and nothing that its user could tell from eager."""

import copy
import inspect
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn, optim

import lowtide
from golden.optimizers import HAND_WRITTEN, Branching, Lion, Momentum, Remembering, TextbookAdamW
from lowtide.measure.meter import working_bytes
from tests.training import (
    SGD,
    assert_trains_like_eager,
    batch,
    compilations,
    compiled,
    decaying,
    fired,
    reasons,
    trainer,
    usual_step,
)

STOCK = [
    partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    partial(optim.Adam, amsgrad=True, foreach=True, maximize=True),
    partial(optim.AdamW, fused=True),
    partial(optim.RMSprop, centered=True, momentum=0.5),
    optim.Adagrad,
    optim.RAdam,
]
WEIGHT_BYTES = 4 * 256 * 256


def name_of(optimizer):
    return getattr(optimizer, "func", optimizer).__name__


def with_gradients(optimizer, count=4):
    weights = [nn.Parameter(torch.randn(256, 256)) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return optimizer(weights), weights


def peak_in_weights(step):
    step(), step()
    return working_bytes(step) / WEIGHT_BYTES


@pytest.mark.parametrize("optimizer", [*HAND_WRITTEN, *STOCK], ids=name_of)
def test_same_as_eager_in_at_most_three_compilations(optimizer):
    count, report = assert_trains_like_eager(only_optimizer=True, optimizer=optimizer, scheduler=decaying, steps=7)
    assert count <= 3
    assert len(report.plans) == 1
    assert not report.refusals or "wait" in reasons(report, "schedule")


@pytest.mark.parametrize("optimizer", [*HAND_WRITTEN, *STOCK[:3]], ids=name_of)
def test_at_most_one_temporary(optimizer):
    made, _ = with_gradients(optimizer, count=2)
    limit = 2.1 if optimizer in STOCK[:2] else 1.1  # these also hold a changed gradient
    assert peak_in_weights(compiled(made).step) < limit


def test_no_temporary_in_generated_kernels():
    made, _ = with_gradients(TextbookAdamW, count=2)
    assert peak_in_weights(compiled(made, executor="inductor").step) < 0.01


def test_groups_and_parameters_without_gradients():
    def grouped(parameters):
        first, *rest = parameters
        unused = nn.Parameter(torch.ones(3))
        return TextbookAdamW([{"params": [first, unused], "lr": 0.1}, {"params": rest, "decay": 0.0}])

    assert_trains_like_eager(only_optimizer=True, optimizer=grouped, scheduler=decaying)


def test_a_gradient_that_comes_and_goes():
    def step(t, x, y):
        t.model(x, y).backward()
        if y[0] % 2:
            t.model.up.bias.grad = None
        t.optimizer.step()
        t.optimizer.zero_grad()

    assert_trains_like_eager(step, only_optimizer=True, optimizer=TextbookAdamW, steps=8)


def closure_step(t, x, y):
    def closure():
        t.optimizer.zero_grad()
        loss = t.model(x, y)
        loss.backward()
        return loss

    return t.optimizer.step(closure)


def test_a_closure_is_part_of_the_graph():
    count, _ = assert_trains_like_eager(closure_step, only_optimizer=True, optimizer=TextbookAdamW)
    assert count == 2


@pytest.mark.parametrize("optimizer", [Branching, optim.Adafactor], ids=name_of)
def test_a_branch_on_a_tensor_runs_in_stretches(optimizer):
    _, report = assert_trains_like_eager(only_optimizer=True, optimizer=optimizer, steps=3)
    assert "in stretches" in reasons(report, "capture")


def test_lbfgs_calls_its_closure_between_stretches():
    eager, t = (trainer(partial(optim.LBFGS, max_iter=4)) for _ in range(2))
    compiled(t.optimizer)
    assert torch.equal(closure_step(t, *batch()), closure_step(eager, *batch()))
    torch.testing.assert_close(t.model.up.weight, eager.model.up.weight)


def test_a_subclass_of_a_stock_optimizer():
    class Clamped(optim.Adam):
        def step(self):
            super().step()
            for p in self.param_groups[0]["params"]:
                p.data.clamp_(-0.1, 0.1)

    count, _ = assert_trains_like_eager(only_optimizer=True, optimizer=Clamped)
    assert count == 1


def test_a_plain_update_function():
    def update(weights, moments, lr):
        with torch.no_grad():
            for index, weight in enumerate(weights):
                moments[index] = 0.9 * moments[index] + weight.grad
                weight -= lr * moments[index]

    _, weights = with_gradients(SGD)
    moments, run = [torch.zeros_like(weight) for weight in weights], compiled(update)
    expected = [nn.Parameter(weight.detach().clone()) for weight in weights], copy.deepcopy(moments)
    for ours, theirs in zip(weights, expected[0], strict=True):
        theirs.grad = ours.grad
    before = compilations()
    for lr in (0.1, 0.09, 0.08, 0.07):
        run(weights, moments, lr)
        update(*expected, lr)
    assert compilations() - before == 2
    torch.testing.assert_close((weights, moments), expected)
    assert peak_in_weights(lambda: run(weights, moments, 0.1)) < 0.01


def test_the_backend_alone_fuses_chains():
    (made, weights), rates = with_gradients(Lion), (0.1, 0.09, 0.08, 0.07, 0.06)
    eager = copy.deepcopy(made)
    step, before = torch.compile(made.step, backend="lowtide", options={"executor": "aten"}), compilations()
    for made.param_groups[0]["lr"] in rates:
        step()
    for eager.param_groups[0]["lr"] in rates:
        for ours, theirs in zip(weights, eager.param_groups[0]["params"], strict=True):
            theirs.grad = ours.grad
        eager.step()
    assert compilations() - before <= 3
    torch.testing.assert_close(weights, eager.param_groups[0]["params"])
    assert "fuse_chain" in fired(lowtide.explain(step))


HOLDERS = {
    "the tensor": lambda tensor: tensor,
    "a view": lambda tensor: tensor.view(-1),
    "a detached tensor": torch.Tensor.detach,
    "its storage": torch.Tensor.untyped_storage,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_rebound_state_is_overwritten_only_if_nobody_holds_it(hold):
    made, [weight] = with_gradients(Momentum, count=1)
    state = compiled(made).state[weight]
    for _ in range(5):
        made.step()
    addresses = state["velocity"].data_ptr(), weight.data_ptr()
    made.step()
    assert (state["velocity"].data_ptr(), weight.data_ptr()) == addresses
    held, before = [hold(state["velocity"]), hold(weight.data)], [state["velocity"].clone(), weight.detach().clone()]
    made.step()
    for holder, old, new in zip(held, before, (state["velocity"], weight), strict=True):
        contents = holder if torch.is_tensor(holder) else torch.empty(0).set_(holder)
        assert torch.equal(contents.view_as(old), old)
        assert not torch.equal(new, old)


def test_an_old_state_that_the_step_keeps_is_not_overwritten():
    _, report = assert_trains_like_eager(only_optimizer=True, optimizer=Remembering)
    assert "still in use" in reasons(report, "reuse")
    assert "used after the assignment" in reasons(report, "reuse")


@pytest.mark.parametrize("optimizer", [optim.AdamW, TextbookAdamW])
def test_a_checkpoint_moves_both_ways(optimizer):
    eager, t = trainer(optimizer), None
    for index in range(6):
        if index % 2 == 0:
            file = io.BytesIO()
            torch.save([(t or eager).model.state_dict(), (t or eager).optimizer.state_dict()], file)
            file.seek(0)
            t = trainer(optimizer if index == 2 else lambda parameters: compiled(optimizer(parameters)))
            for part, state in zip((t.model, t.optimizer), torch.load(file), strict=True):
                part.load_state_dict(state)
        usual_step(eager, *batch(index))
        usual_step(t, *batch(index))
    torch.testing.assert_close(t.optimizer.state_dict()["state"], eager.optimizer.state_dict()["state"])
    torch.testing.assert_close(t.model.state_dict(), eager.model.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_compiled_and_independent(duplicate):
    made, weights = with_gradients(optim.AdamW, count=1)
    assert compiled(made) is made
    assert type(made) is optim.AdamW
    assert inspect.signature(made.step) == inspect.signature(optim.AdamW(weights).step)
    twin, before = duplicate(duplicate(made)), weights[0].detach().clone()
    [weight] = twin.param_groups[0]["params"]
    weight.grad = torch.ones_like(weight)
    assert "reuse" in fired(lowtide.explain(twin))
    twin.step()
    assert torch.equal(weights[0], before)
    assert not torch.equal(weight, before)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_made_afterwards_and_new_options():
    made, _ = with_gradients(SGD)
    scheduler = decaying(compiled(made))
    made.step()
    scheduler.step()
    assert "reuse" in fired(lowtide.explain(made))
    assert "reuse" not in fired(lowtide.explain(compiled(made, disable=["reuse"])))


def test_explain_takes_an_optimizer_that_is_not_compiled():
    made, _ = with_gradients(SGD, count=1)
    assert len(lowtide.explain(made).plans) == 1
    assert "step" not in vars(made)


def test_an_error_of_the_users_does_not_end_compilation():
    class Picky(Momentum):
        def step(self, fail=False):
            if fail:
                raise KeyError("mine")
            super().step()

    made = compiled(with_gradients(Picky)[0])
    with pytest.raises(KeyError, match="mine"):
        made.step(fail=True)
    assert len(lowtide.explain(made).plans) == 1


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        (partial(optim.AdamW, lr=1e-3), torch.float16),
        (partial(optim.Adam, lr=1e-3, amsgrad=True, weight_decay=0.1), torch.bfloat16),
        (partial(optim.Adagrad, lr=2**-10), torch.float16),
    ],
    ids=["AdamW", "Adam", "Adagrad"],
)
@pytest.mark.parametrize("executor", ["aten", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_fused_update_of_16_bit_weights_rounds_once(optimizer, dtype, executor):
    def updated(prepare):
        torch.manual_seed(0)
        weight = nn.Parameter((torch.randn(32, 32) / 8).to(dtype))
        stepping = prepare(optimizer([weight], fused=True))
        for _ in range(2):
            weight.grad = (torch.randn(32, 32) / 1000).to(dtype)
            stepping.step()
        return [weight.detach(), *stepping.state[weight].values()]

    for ours, eager in zip(updated(partial(compiled, executor=executor)), updated(lambda x: x), strict=True):
        assert ours.dtype == eager.dtype
        assert (ours != eager).float().mean() < 0.01  # float32's own rounding may tip a tie


def test_fused_sgd_on_16_bit_weights_rounds_once():
    """The reference is the float32 kernel, since the CPU's 16-bit one skips most elements on torch 2.13."""
    narrow = nn.Parameter(torch.randn(32, 32).bfloat16())
    wide = nn.Parameter(narrow.detach().float())
    make = partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.1, fused=True)
    ours, reference = compiled(make([narrow])), make([wide])
    for _ in range(2):
        narrow.grad = torch.randn_like(narrow)
        wide.grad = narrow.grad.float()
        ours.step(), reference.step()
        momenta = ours.state[narrow]["momentum_buffer"], reference.state[wide]["momentum_buffer"]
        for stored, exact in ((narrow.detach(), wide.detach()), momenta):
            assert stored.dtype is torch.bfloat16
            assert (stored != exact.bfloat16()).float().mean() < 0.01
            exact.copy_(stored)
