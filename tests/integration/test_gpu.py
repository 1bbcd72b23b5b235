"""The golden cases, the public architectures and the options on a GPU, whose plans and kernels are not a CPU's."""

from functools import partial

import pytest
import torch

import lowtide
from golden.architectures import ARCHITECTURES
from golden.cases import CASES
from golden.checks import NEGLIGIBLE_BYTES
from golden.stepping import Stepper, eager_and_float64_results
from lowtide.measure.compare import assert_same
from lowtide.measure.meter import working_bytes
from tests.helpers import fired
from tools.fuzz.campaign import run_seed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# At a CPU's sizes a GPU spends its time launching kernels, and no rewrite pays.
SCALE = 4
EXECUTORS = ["aten", "inductor"]


def run_and_compare(case, scale=SCALE, **options):
    """The report, and the peak as a share of eager's."""
    options = {"strict": True, **case.options, **options}
    step = Stepper(case.build("cuda", scale), partial(lowtide.apply_passes, **options))
    assert_same(step.results(), *eager_and_float64_results(case, "cuda", scale))
    peak, eager = (working_bytes(each, "cuda") for each in (step, Stepper(case.build("cuda", scale))))
    report = lowtide.explain(step.target, *step.work.args, **step.work.kwargs)
    print(f"measured {peak}, predicted {report.peak_after - report.held}, eager {eager}, fired {sorted(fired(report))}")
    return report, peak / (eager + NEGLIGIBLE_BYTES)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", CASES)
def test_golden_case(name, executor):
    _, share = run_and_compare(CASES[name], executor=executor)
    assert share <= 1.02


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name):
    _, share = run_and_compare(ARCHITECTURES[name], scale=1, executor="aten", shard_size=61)
    assert share <= 1.02


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", ["lm_head", "translation_with_copy_gate", "contrastive"])
def test_uneven_shards(name, executor):
    report, share = run_and_compare(CASES[name], scale=1, executor=executor, shard_size=97)
    assert "shard" in fired(report)
    assert share < 1 / 4


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", ["lm_head", "step_with_adamw"])
def test_in_an_arena(name, executor):
    _, share = run_and_compare(CASES[name], executor=executor, arena=True)
    assert share < 1


@pytest.mark.parametrize("seed", range(16))
def test_random_program(seed):
    program, outcome = run_seed(seed, "aten" if seed % 4 else "inductor", device="cuda")
    assert outcome.fault is None, f"{outcome.detail}\n{program.source()}"
