"""Results on a GPU, whose plans and kernels are not a CPU's."""

import pytest
import torch

from golden.architectures import ARCHITECTURES
from golden.case import Case, Workload
from golden.cases import CASES
from golden.full_size import Head, llama_step
from golden.stepping import eager_and_float64_results
from lowtide.measure.compare import assert_same
from lowtide.search.pick import preferring
from tests.gpu.observe import EXECUTORS, SCALE, compiled, report_of
from tests.helpers import fired
from tools.dry_gpu import state
from tools.fuzz.campaign import run_seed

pytestmark = pytest.mark.values


def assert_same_as_eager(case, scale=1, **options):
    step = compiled(case, scale, **options)
    results = step.results()
    if "offload" in case.options:
        results |= {name: x.cuda() for name, x in results.items() if name.startswith("optimizer") and x.dim()}
    assert_same(results, *eager_and_float64_results(case, "cuda", scale))
    return report_of(step)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", CASES)
def test_golden_case(name, executor):
    if state.is_active() and executor == "inductor":
        pytest.skip("Triton's interpreter takes minutes at this size")
    assert_same_as_eager(CASES[name], 1 if state.is_active() else SCALE, executor=executor)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, cudnn_if_real):
    assert_same_as_eager(ARCHITECTURES[name], executor="aten", shard_size=61)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", ["lm_head", "translation_with_copy_gate", "contrastive"])
def test_uneven_shards(name, executor):
    assert "shard" in fired(assert_same_as_eager(CASES[name], executor=executor, shard_size=97))


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", ["lm_head", "step_with_adamw"])
def test_in_an_arena(name, executor):
    assert_same_as_eager(CASES[name], executor=executor, arena=True)


@pytest.mark.brief
def test_a_whole_llama_step():
    case = Case("llama", lambda scale: llama_step(64, 1, 1000, 2, 32))
    assert "shard" in fired(assert_same_as_eager(case, shard_size=24))


@pytest.mark.brief
def test_a_head_whose_shards_cancel():
    """With labels in order and hidden states far from zero, a running sum in 16 bits would miss the comparison."""

    def build(scale):
        hidden = (torch.randn(512, 64) + 3).bfloat16().requires_grad_()
        return Workload(Head(64, 600), (hidden, torch.randint(600, (512,)).sort().values))

    with preferring(lambda setting: any("second loop" in each.detail for each in setting.candidate.rewrites)):
        report = assert_same_as_eager(Case("head", build), shard_size=48)
    assert any("second loop" in rewrite.detail for rewrite in report.rewrites)


def test_a_misaligned_input():
    def build(scale):
        return Workload(None, (torch.randn(4, 33, 257),), step=lambda x: (x[:, 1:] * 2).logsumexp(-1))

    assert_same_as_eager(Case("shifted", build))


@pytest.mark.parametrize("seed", range(16))
def test_random_program(seed):
    program, outcome = run_seed(seed, "aten" if seed % 4 else "inductor", device="cuda")
    assert outcome.fault is None, f"{outcome.detail}\n{program.source()}"
