"""Draws that backward makes again, beside other threads that draw."""

import threading
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.execute import draws
from lowtide.graph.intrinsics import Replay

NOISES = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "native_dropout": lambda x: torch.native_dropout(x.T, 0.3, True)[0].T,
    "feature_dropout": lambda x: F.dropout1d(x[None], 0.3)[0],
    "bernoulli": lambda x: x * torch.bernoulli(torch.full_like(x, 0.6)),
    "rand_like": lambda x: x * torch.rand_like(x),
    "randn": lambda x: x * torch.randn(x.shape),
    "a_few_normals": lambda x: x * torch.randn(3).sum(),
    "randint": lambda x: x * torch.randint(1, 5, x.shape),
    "uniform_": lambda x: x * torch.empty_like(x).uniform_(1, 2),
    "exponential_": lambda x: x * torch.empty_like(x).exponential_(),
    "randperm": lambda x: x[torch.randperm(len(x))],
}


@torch.library.custom_op("lowtide_tests::noise_like", mutates_args=())
def noise_like(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise_like.register_fake(lambda x: torch.empty_like(x))


@contextmanager
def beside_an_idle_thread():
    finished = threading.Event()
    thread = threading.Thread(target=finished.wait)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def noisy_loss(noise):
    """It is linear in `x`, so `sum(x * x.grad)` is the loss if backward has forward's noise."""
    scale = torch.rand(12, 10)
    return lambda x: checkpoint(lambda x: noise(x * scale) * scale, x, use_reentrant=False).sum()


def compiled(function):
    return lowtide.apply_passes(function, executor="aten", strict=True)


def steps(loss_of, x):
    torch.manual_seed(1)
    losses = [loss_of(x) for _ in range(3)]
    return losses, [torch.autograd.grad(loss, x) for loss in losses], torch.get_rng_state()


def replays(function, *args):
    return any(isinstance(op.target, Replay) for op in lowtide.explain(function, *args).plans[0].graph.ops)


@pytest.fixture
def x():
    return torch.rand(12, 10, requires_grad=True)


@pytest.mark.parametrize("noise", NOISES)
def test_a_replayed_draw(noise, x, monkeypatch):
    eager = noisy_loss(NOISES[noise])
    lean = compiled(eager)
    assert replays(lean, x)
    torch.testing.assert_close(steps(lean, x), steps(eager, x), rtol=0, atol=0)
    with beside_an_idle_thread():
        torch.testing.assert_close(steps(lean, x), steps(eager, x), rtol=0, atol=0)

        def state_and_then_another_threads_draw(device):
            state = torch.get_rng_state()
            torch.rand(count)
            return state

        monkeypatch.setattr(draws, "random_state", state_and_then_another_threads_draw)
        for count in (1, 624):  # noqa: B007  (624 leads to the same place in the generator's next block)
            loss = lean(x)
            torch.testing.assert_close((x * torch.autograd.grad(loss, x)[0]).sum(), loss)


def test_a_thread_that_draws_all_the_time_spoils_no_gradient_and_gets_no_number_twice():
    x, drawn, finished = torch.rand(150, 150, dtype=torch.float64, requires_grad=True), [], threading.Event()
    lean = compiled(lambda x: checkpoint(lambda x: F.dropout(x * torch.rand_like(x)), x, use_reentrant=False).sum())
    lean(x).backward()

    def load():
        while not finished.is_set():
            drawn.append(torch.randint(2**62, ()).item())

    loader = threading.Thread(target=load)
    loader.start()
    try:
        for _ in range(20):
            loss = lean(x)
            torch.testing.assert_close((x * torch.autograd.grad(loss, x)[0]).sum(), loss)
    finally:
        finished.set()
        loader.join()
    assert len(set(drawn)) == len(drawn) > 0


@pytest.mark.parametrize("draw", [torch.poisson, noise_like])
def test_a_checkpoint_repeats_a_draw_that_takes_no_generator(draw, x):
    eager = noisy_loss(lambda x: x * draw(x.detach() + 3))
    lean = compiled(eager)
    torch.testing.assert_close(steps(lean, x), steps(eager, x))
    assert replays(lean, x)


LAYOUTS = {
    "transposed": lambda x: x.T,
    "transposed slice": lambda x: x.T[1:],
    "every other column": lambda x: x[:, ::2],
    "expanded": lambda x: x.T[:, None].expand(-1, 3, -1),
}
IN_PLACE = {
    "dropout": lambda x: F.dropout(x, 0.3, inplace=True),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "bernoulli": lambda x: x * torch.empty_like(x).bernoulli_(0.6),
    "normal": lambda x: x * torch.empty_like(x).normal_(),
    "uniform": lambda x: x * torch.empty_like(x).uniform_(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_replay_has_forwards_mask_when_its_operand_was_saved_as_a_copy(layout, x):
    def eager(x):
        return checkpoint(lambda x: F.dropout(x, 0.3).square(), LAYOUTS[layout](x), use_reentrant=False).sum()

    lean, wanted = compiled(eager), steps(eager, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().contiguous(), lambda saved: saved):
        torch.testing.assert_close(steps(lean, x), wanted)
    replay = draws.Draw(torch.ops.aten.native_dropout.default, x.device)
    state, _, mask = replay.record(LAYOUTS[layout](x), 0.3, True)
    assert torch.equal(replay.replay(state, LAYOUTS[layout](x).contiguous(), 0.3, True)[1], mask)


@pytest.mark.parametrize("noise", IN_PLACE)
def test_a_draw_into_a_transposed_tensor(noise, x):
    def eager(x):
        return checkpoint(lambda x: IN_PLACE[noise](x.T * 2), x, use_reentrant=False).square().sum()

    torch.testing.assert_close(steps(compiled(eager), x), steps(eager, x))


def test_the_users_own_generator_is_drawn_from_once(x):
    generator = torch.Generator()

    def eager(x):
        return (x * torch.rand(x.shape, generator=generator)).sin().sum()

    def run(loss_of):
        generator.manual_seed(2)
        return steps(loss_of, x), generator.get_state()

    torch.testing.assert_close(run(lowtide.apply_passes(eager, executor="aten", budget="min")), run(eager))


def test_attention_with_dropout(x):
    def attend(x):
        return F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.4)[0, 0]

    eager = noisy_loss(attend)
    with beside_an_idle_thread():
        torch.testing.assert_close(steps(compiled(eager), x), steps(eager, x))


@pytest.mark.parametrize("noise", [F.dropout, lambda x: x * noise_like(x.detach())], ids=["dropout", "custom op"])
def test_an_unexpected_gradient_meets_forwards_draws(noise, x):
    def eager(x):
        hidden = checkpoint(noise, x.sin(), use_reentrant=False)
        return hidden.square().sum(), noise(hidden).exp() + 1

    lean = compiled(eager)
    torch.testing.assert_close(*(steps(lambda x, f=f: f(x)[1].sum(), x) for f in (lean, eager)))
