"""What makes a step quick on a GPU. Times come from the stand-in's clock, and no test reads a real one."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from golden.case import Case, Workload
from golden.cases import CASES
from golden.full_size import FULL_SIZE, VOCAB, llama_step
from lowtide.compat.inductor import names_of
from lowtide.execute import generated
from lowtide.runtime.buckets import _Updates
from tests.gpu.observe import EXECUTORS, compiled, report_of
from tests.gpu.test_values import assert_same_as_eager
from tools.dry_gpu import state
from tools.dry_gpu.clock import estimate

LAUNCH_SECONDS = 10e-6
needs_the_clock = pytest.mark.skipif(not state.is_active(), reason="a real card has a real clock")


def reading_of(step):
    return estimate(step, launch_seconds=LAUNCH_SECONDS)


STEPS = FULL_SIZE | {"llama_of_two_layers": Case("llama", lambda scale: llama_step(2048, 2, VOCAB, 4, 2048))}


@needs_the_clock
@pytest.mark.parametrize(
    "name",
    [pytest.param("head_8b", marks=pytest.mark.brief), "distillation_1b", "contrastive_32k", "llama_of_two_layers"],
)
def test_the_cost_model_agrees_with_the_clock(name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these steps are sized for an H100")
    step = compiled(STEPS[name])
    for _ in range(3):  # an optimizer's first steps compile again
        step()
    reading, predicted = reading_of(step), sum(plan.estimate.seconds for plan in report_of(step).plans)
    print(f"{1e3 * predicted:.1f} ms predicted; the clock reads {reading}")
    assert predicted == pytest.approx(reading.seconds, rel=0.15)


@needs_the_clock
@pytest.mark.brief
def test_the_cost_model_counts_what_crosses_the_link():
    step = compiled(CASES["step_with_offloaded_state"], executor="aten")
    step(), step()
    reading, (plan,) = reading_of(step), report_of(step).plans
    assert plan.estimate.linked == reading.linked > 0
    assert plan.estimate.seconds == pytest.approx(reading.seconds, rel=0.3)


class Overlap:
    """A transfer and some matmuls, of about the same time."""

    def __init__(self):
        self.home, self.side = torch.empty(16 << 20, pin_memory=True), torch.cuda.Stream()
        self.target, self.x = torch.empty(16 << 20, device="cuda"), torch.empty(2048, 2048, device="cuda")
        self.transfer, self.work = (reading_of(each).seconds for each in (self.fetch, self.multiply))

    def fetch(self):
        with self.side:
            self.target.copy_(self.home, non_blocking=True)

    def multiply(self):
        for _ in range(4):
            self.x @ self.x


@needs_the_clock
@pytest.mark.brief
@pytest.mark.parametrize("between", ["nothing", "the stream waits", "the host waits"])
def test_a_missed_overlap_shows_as_time(between):
    parts = Overlap()

    def step():
        parts.fetch()
        if between == "the stream waits":
            torch.cuda.current_stream().wait_event(parts.side.record_event())
        elif between == "the host waits":
            parts.side.synchronize()
        parts.multiply()

    expected = max(parts.transfer, parts.work) if between == "nothing" else parts.transfer + parts.work
    assert reading_of(step).seconds == pytest.approx(expected, rel=0.02)


@needs_the_clock
@pytest.mark.brief
def test_a_slow_host_sets_the_time_of_small_kernels():
    x = torch.empty(100, device="cuda")
    reading = reading_of(lambda: [x.view(10, 10) + 1 for _ in range(200)])
    assert (reading.launches, reading.seconds) == (200, pytest.approx(200 * LAUNCH_SECONDS, rel=0.01))


class MaskedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(32, 96, dtype=torch.float16)

    def forward(self, x):
        q, k, v = (each.transpose(1, 2) for each in self.mix(x).chunk(3, -1))
        mask = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).tril()
        return F.scaled_dot_product_attention(q, k, v, mask).float().square().sum()


@pytest.fixture
def without_cudnn_attention():
    """As on every card before the H100."""
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no flash attention")
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


def masked_attention(length):
    return Case("masked", lambda _: Workload(MaskedAttention(), (torch.randn(2, length, 2, 32, dtype=torch.float16),)))


def attention_kernels(report):
    return [op.name.removeprefix("_scaled_dot_product_") for op in report.plans[0].graph.ops if "attention" in op.name]


@pytest.mark.parametrize("executor", [pytest.param("aten", marks=pytest.mark.brief), *EXECUTORS[1:]])
@pytest.mark.parametrize("length", [1024, 1000])
def test_a_causal_mask_gives_way_to_flash_attention(length, executor, without_cudnn_attention):
    step = compiled(masked_attention(length), executor=executor)
    step()
    assert attention_kernels(report_of(step)) == ["flash_attention", "flash_attention_backward"]


@pytest.mark.values
def test_flash_attention_gives_eagers_results(without_cudnn_attention):
    assert "flash_attention" in attention_kernels(assert_same_as_eager(masked_attention(600), executor="aten"))


@pytest.mark.parametrize("fused", [False, True])
def test_adams_powers_are_taken_once(fused, monkeypatch):
    monkeypatch.setattr(generated, "_shared", {})
    weight = nn.Parameter(torch.empty(2048, 2048, device="cuda"))
    optimizer = lowtide.apply_passes(torch.optim.AdamW([weight], fused=fused), strict=True)
    for _ in range(2):
        weight.grad = torch.empty_like(weight)
        optimizer.step()
    files = [names_of(code)["__file__"] for kernels in generated._shared.values() for code in kernels._generated]
    kernels = [each for file in files for each in Path(file).read_text().split("@triton.jit")[1:]]
    wide = [body for body in (each.split("'''")[0] for each in kernels) if f"xnumel = {weight.numel()}" in body]
    assert wide
    assert not any("pow(" in body for body in wide)


@pytest.mark.brief
def test_backward_never_waits_for_a_reduction():
    """NCCL's futures are done as soon as their work is queued."""
    weights = [nn.Parameter(torch.empty(8, device="cuda")) for _ in range(40)]
    updates, queued = _Updates(torch.optim.SGD(weights)), torch.futures.Future()
    queued.set_result(None)
    for weight in weights:
        assert not updates.updated
        updates.on_bucket([(weight, torch.empty_like(weight))], queued, weight is weights[-1])
    assert len(updates.updated) == len(weights) - 1
