"""Code that uses streams and events runs as written, and what is around it is still compiled."""

import pytest
import torch
from torch import nn

import lowtide
from tests.gpu.observe import syncs_in

pytestmark = [pytest.mark.brief, pytest.mark.races]


def in_a_context(side, x):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return (x + 1).cos()


def in_the_stream_itself(side, x):
    side.wait_event(torch.accelerator.current_stream().record_event())
    with side:
        return (x + 1).cos()


def after_setting_it(side, x):
    usual, ready = torch.cuda.current_stream(), torch.cuda.Event()
    ready.record()
    torch.cuda.set_stream(side)
    ready.wait()
    y = (x + 1).cos()
    x.record_stream(side)
    torch.cuda.set_stream(usual)
    return y


def in_a_loop(side, x):
    for _ in range(2):
        y = in_a_context(side, x)
    return y


def stream_of(tensor):
    segments = torch.cuda.memory_snapshot()
    return next(each["stream"] for each in segments if 0 <= tensor.data_ptr() - each["address"] < each["total_size"])


def compiled_ops(function, *args):
    return {op.name.rstrip("_") for plan in lowtide.explain(function, *args).plans for op in plan.graph.ops}


@pytest.mark.filterwarnings("ignore:.*graph break")
@pytest.mark.parametrize("on_the_side", [in_a_context, in_the_stream_itself, after_setting_it, in_a_loop])
def test_work_stays_on_its_stream(on_the_side):
    side, x = torch.cuda.Stream(), torch.zeros(64, 64, device="cuda")

    @lowtide.apply_passes(executor="aten", strict=True)
    def work(x):
        before = (x * 2).sin()
        aside = on_the_side(side, before)
        return before, aside, before.tanh()

    for _ in range(2):
        before, aside, after = work(x)
        assert [stream_of(each) for each in (before, aside, after)] == [0, side.cuda_stream, 0]
        torch.cuda.synchronize()
    assert {"sin", "tanh"} <= compiled_ops(work, x)


@pytest.mark.filterwarnings("ignore:.*graph break")
def test_work_stays_on_its_stream_through_the_backend():
    side, x = torch.cuda.Stream(), torch.zeros(64, 64, device="cuda")
    work = torch.compile(in_a_context, backend="lowtide", options={"executor": "aten"})
    assert stream_of(work(side, x)) == side.cuda_stream


def test_a_block_on_a_stream_is_reported_and_the_model_in_it_is_compiled():
    side, x = torch.cuda.Stream(), torch.zeros(64, 64, device="cuda")
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh()).cuda()

    def loss_of(x):
        return model(x).square().mean()

    @lowtide.apply_passes(executor="aten", strict=True)
    def work(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return loss_of(x)

    loss = work(x)
    loss.backward()
    assert stream_of(loss) == stream_of(model[0].weight.grad) == side.cuda_stream
    torch.cuda.synchronize()
    report = lowtide.explain(work, x)
    assert any("a stream's with block" in refusal.reason for refusal in report.refusals)
    assert "tanh" in compiled_ops(work, x)


def test_a_wait_leaves_the_callers_input_alone():
    side, x = torch.cuda.Stream(), torch.zeros(32, 256, device="cuda")

    @lowtide.apply_passes(strict=True)
    def work(x):
        torch.cuda.current_stream().wait_stream(side)
        return (x * 2 + torch.rand(32, 256, device="cuda")).sin()

    assert work(x).data_ptr() != x.data_ptr()


WAITS = {
    "device": lambda: torch.cuda.synchronize(),
    "accelerator": lambda: torch.accelerator.synchronize(),
    "stream": lambda: torch.cuda.default_stream().synchronize(),
    "new stream": lambda: torch.Stream("cuda").synchronize(),
    "event": lambda: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_step_that_synchronises(name):
    layer, x, wait = nn.Linear(64, 64, device="cuda"), torch.zeros(8, 64, device="cuda"), WAITS[name]

    @lowtide.apply_passes(executor="aten", strict=True)
    def step():
        wait()
        layer(x).tanh().sum().backward()
        wait()

    step()
    assert syncs_in(step) == syncs_in(lambda: (wait(), wait())) > 0
    assert "tanh_backward" in compiled_ops(step)


def test_timing_events_are_recorded_on_both_sides_of_the_work():
    order = []

    class Noting(torch.cuda.Event):
        def record(self):
            order.append(torch.cuda.memory_allocated())
            super().record()

    start, end = Noting(enable_timing=True), Noting(enable_timing=True)

    @lowtide.apply_passes(executor="aten", strict=True)
    def work(x):
        start.record()
        y = x.sin()
        end.record()
        return y

    y = work(torch.zeros(64, 64, device="cuda"))
    assert order[1] - order[0] == y.nbytes
