"""Peaks, predictions and host syncs on a GPU. Nothing here reads a value, so the stand-in runs it at any size."""

import pytest
import torch
from torch import nn

import lowtide
from golden.architectures import ARCHITECTURES
from golden.case import Case, Workload
from golden.cases import CASES
from golden.checks import NEGLIGIBLE_BYTES
from golden.deep import transformer
from golden.full_size import FULL_SIZE, llama_step
from lowtide.measure.meter import MIB
from tests.gpu.observe import EXECUTORS, compiled, counts_of_skipped_rows, eager_usage, observed, usage_of
from tests.helpers import fired


def assert_predicted(usage, report):
    assert report.peak_after - report.held == pytest.approx(usage.requested, rel=0.03, abs=NEGLIGIBLE_BYTES)


def assert_no_more_than(usage, eager):
    assert usage.requested <= 1.01 * eager.requested + NEGLIGIBLE_BYTES


def cases(names, brief=()):
    """Each under both executors. CI runs the `brief` pairs."""
    pairs = [(name, executor) for name in names for executor in EXECUTORS]
    return [pytest.param(*pair, marks=[pytest.mark.brief] * (pair in brief)) for pair in pairs]


@pytest.mark.parametrize(("name", "executor"), cases(CASES, [("smoothing_and_class_weights", "aten")]))
def test_golden_case(name, executor):
    case = CASES[name]
    (usage, report), eager = observed(case, executor=executor), eager_usage(case)
    if case.is_predicted:
        assert_predicted(eager if any(plan.as_written for plan in report.plans) else usage, report)
    # A step that offloads ends by waiting for its last transfer, so that the host can read the state.
    assert usage.syncs <= eager.syncs + ("offload" in case.options) + counts_of_skipped_rows(report)
    assert_no_more_than(usage, eager)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, cudnn_if_real):
    case = ARCHITECTURES[name]
    assert_no_more_than(observed(case, 1, executor="aten", shard_size=61)[0], eager_usage(case, 1))


@pytest.mark.brief
def test_an_encoder_without_a_mask_gets_a_fused_attention_kernel():
    """transformers makes a mask for an export, and torch 2.11 tells all compiled code that it is being exported."""
    usage, report = observed(ARCHITECTURES["vit"], 1, executor="aten")
    assert "_scaled_dot_product_efficient_attention" in {op.name for plan in report.plans for op in plan.graph.ops}
    assert_no_more_than(usage, eager_usage(ARCHITECTURES["vit"], 1))


@pytest.mark.parametrize(
    ("name", "budget", "most_mib"),
    [
        pytest.param("head_8b", None, 1700, marks=pytest.mark.brief),
        ("head_8b", "min", 1300),
        ("distillation_1b", None, 1560),
        ("distillation_1b", "min", 1290),
        ("contrastive_32k", None, 600),
        ("llama_1b_step", None, 8000),
        ("llama_1b_step", "min", 3600),
        ("llama_1b_batch", "min", 3300),
        ("llama_1b_long", "min", 4500),
    ],
)
def test_at_full_size(name, budget, most_mib):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the plans, and so the limits, are those of an H100 or an H200")
    usage, report = observed(FULL_SIZE[name], budget=budget)
    assert usage.peak <= most_mib * MIB
    assert report.peak_after - report.held == pytest.approx(usage.peak, rel=0.03)
    assert usage.syncs == counts_of_skipped_rows(report) <= 1
    assert not [refusal for refusal in report.refusals if refusal.rule in ("capture", "passes")]


@pytest.mark.races
def test_offloaded_activations_leave_the_card_without_a_wait():
    def with_only_the_norms_trained(scale):
        work = FULL_SIZE["llama_1b_long"].builder(scale)
        for weight in work.model.parameters():
            weight.requires_grad_(weight.dim() == 1)
        return work

    options = {"budget": "min", "disable": ["skip_rows"], "offload": "activations"}
    usage, report = observed(Case("frozen", with_only_the_norms_trained), **options)
    assert usage.peak < 16 * 128 * MIB  # the layers' inputs alone
    assert report.peak_after - report.held == pytest.approx(usage.peak, rel=0.03)
    assert usage.syncs == 0


@pytest.mark.brief
def test_a_whole_step_of_wide_layers():
    """At this size torch 2.11 makes a norm's two gradients in one kernel, which drops a dimension of its result."""
    usage, report = observed(Case("llama", lambda scale: llama_step(2048, 1, 128256, 4, 2048)))
    assert "shard" in fired(report)
    assert_predicted(usage, report)
    assert usage.syncs == counts_of_skipped_rows(report) <= 1


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", ["lm_head", "translation_with_copy_gate", "contrastive"])
def test_uneven_shards(name, executor):
    usage, _ = observed(CASES[name], 1, executor=executor, shard_size=97)
    assert usage.peak < eager_usage(CASES[name], 1).peak / 4


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", ["lm_head", "step_with_adamw"])
def test_in_an_arena(name, executor):
    assert observed(CASES[name], executor=executor, arena=True)[0].peak < eager_usage(CASES[name]).peak


@pytest.mark.parametrize("executor", [pytest.param("aten", marks=pytest.mark.brief), "inductor"])
def test_the_lowest_budget_holds(executor):
    """Attention, norms, biases and an embedding, which all take scratch, at sizes that the allocator rounds."""
    case = Case("transformer", lambda scale: transformer(scale, depth=2))
    with pytest.raises(lowtide.BudgetError) as refused:
        compiled(case, 13, executor=executor, budget="1MiB")()
    usage, report = observed(case, 13, executor=executor, budget=refused.value.lowest)
    assert 0.85 * refused.value.lowest < report.held + usage.peak <= refused.value.lowest


@pytest.mark.brief
@pytest.mark.parametrize("sliced_by", ["the graph", "the caller"])
def test_a_misaligned_input_is_not_copied(sliced_by):
    def build(scale):
        logits, start = torch.empty(8, 1024, 50257, dtype=torch.bfloat16), int(sliced_by == "the graph")
        return Workload(None, (logits[:, 1 - start :],), step=lambda x: (x[:, start:].float() * 2).logsumexp(-1).mean())

    usage, report = observed(Case("shifted", build))
    assert usage.peak < MIB
    assert_predicted(usage, report)


@pytest.mark.parametrize(("name", "executor"), cases(["RAdam", "NAdam", "clamped"], [("RAdam", "aten")]))
def test_numbers_reach_the_device_without_a_wait(name, executor):
    def build(scale):
        layer = nn.Linear(256, 256)
        with torch.device("cpu"):  # where the step counts are kept
            optimizer = getattr(torch.optim, name, torch.optim.SGD)(layer.parameters(), lr=0.1)

        def step(x):
            layer(x).sum().backward()
            if name == "clamped":
                layer.weight.grad.clamp_(max=10 * optimizer.param_groups[0]["lr"])
            optimizer.step()
            optimizer.zero_grad()

        return Workload(layer, (torch.randn(8, 256),), step=step, optimizer=optimizer)

    assert usage_of(compiled(Case(name, build), executor=executor)).syncs == 0
