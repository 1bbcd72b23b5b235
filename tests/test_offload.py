"""`offload="optimizer"` on a CPU, where the state's home is a mapped file."""

import copy
from functools import partial

import pytest
import torch

import lowtide
from golden.optimizers import Lion, TextbookAdamW
from lowtide.hosting.tensor import Hosted
from lowtide.measure.meter import working_bytes
from tests.training import Deep, assert_trains_like_eager, batch, compiled, fired, trainer, usual_step

OFFLOAD = {"offload": "optimizer"}
DATA = batch(width=256)


def is_hosted(tensor):
    return isinstance(tensor, Hosted)


def large_state(optimizer):
    return [x for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x) and x.ndim]


@pytest.mark.parametrize(
    ("optimizer", "only_optimizer", "executor"),
    [(torch.optim.AdamW, False, "aten"), (TextbookAdamW, True, "aten"), (Lion, False, "inductor")],
)
def test_same_as_eager(optimizer, only_optimizer, executor):
    parts = {"optimizer": optimizer, "model": partial(Deep, 2), "width": 256, "steps": 3}
    options = {**OFFLOAD, "executor": executor}
    count, report = assert_trains_like_eager(only_optimizer=only_optimizer, options=options, **parts)
    assert (count, len(report.plans)) == (2, 1)
    assert "offload" in fired(report)


def test_state_is_on_the_device_only_around_its_update():
    t, step = trainer(TextbookAdamW, model=partial(Deep, 5)), compiled(usual_step, **OFFLOAD)
    first = lowtide.explain(step, t, *DATA)  # the step that creates the state
    assert first.peak_after - first.held < 6.5 * Deep.LAYER_BYTES  # the state is 10
    step(t, *DATA), step(t, *DATA)
    addresses = [x.data_ptr() for x in large_state(t.optimizer)]
    assert working_bytes(lambda: step(t, *DATA)) < 6.5 * Deep.LAYER_BYTES
    assert all(map(is_hosted, large_state(t.optimizer)))
    assert addresses == [x.data_ptr() for x in large_state(t.optimizer)]


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, TextbookAdamW])
def test_checkpoints_and_eager_steps(optimizer):
    eager, t = (trainer(optimizer, model=partial(Deep, 1)) for _ in range(2))
    step = compiled(usual_step, **OFFLOAD)
    for run in (step, usual_step, step):
        run(t, *DATA)
        usual_step(eager, *DATA)
        t.optimizer.load_state_dict(copy.deepcopy(t.optimizer.state_dict()))
        assert all(map(is_hosted, large_state(t.optimizer)))
    torch.testing.assert_close(t.optimizer.state_dict()["state"], eager.optimizer.state_dict()["state"])


def test_a_holder_of_rebound_state_keeps_its_values():
    t, step = trainer(Lion, model=partial(Deep, 1)), compiled(usual_step, **OFFLOAD)
    step(t, *DATA), step(t, *DATA)
    [held] = large_state(t.optimizer)
    before = held.clone()
    step(t, *DATA)
    assert torch.equal(held, before)
    assert is_hosted(large_state(t.optimizer)[0])
