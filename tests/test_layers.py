"""Equal layers are planned as one body, and the plan that is written out from it is right."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import lowtide
from golden.full_size import llama_step
from lowtide.cost import estimate
from lowtide.cost.estimate import Model
from lowtide.graph.layers.runs import EntangledError
from lowtide.graph.layers.unfold import unfolded
from lowtide.measure.meter import working_bytes
from lowtide.policy import changed_policy
from lowtide.search import beam
from lowtide.target.segments import Segment, segmented
from tests.helpers import assert_same_as_eager, fired
from tests.stacks import FEATURES, Listed, Residual, Stacked, batch, random_stack
from tests.training import assert_trains_like_eager, usual_step
from tools.fuzz.forcing import forcing_layer_loops, forcing_parts

WHOLE_BATCH = {"disable": ["parts"]}
LEAN = {"executor": "aten", "budget": "min", **WHOLE_BATCH}
# These layers differ from each other, or read more than their neighbour.
UNEQUAL = {"own_scalar", "sliced_input", "long_skip"}


@pytest.fixture
def folded(monkeypatch):
    """Each chosen plan, as the search had it before writing it out."""
    graphs = []
    monkeypatch.setattr(beam, "unfolded", lambda graph: graphs.append(graph) or unfolded(graph))
    return graphs


def counts(graphs):
    return [stack.count for graph in graphs[:1] for stack in graph.stacks]


def assert_same_in_float64(model):
    """A deep stack has hundreds of tiny results. In float32, one of them misses twice eager's error by chance."""
    x, y = batch()
    return assert_same_as_eager(model.double(), x.double(), y, **LEAN)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_stack_is_right_however_its_layers_are_tied(feature, folded):
    report = assert_same_in_float64(Stacked(8, features=(feature,)))
    assert bool(folded) == (feature not in UNEQUAL)
    assert "layers" not in {refusal.rule for refusal in report.refusals}
    assert report.peak_after < report.peak_before or feature == "checkpoint"


@pytest.mark.slow
@pytest.mark.parametrize("forcing", [partial(forcing_parts, 200), forcing_layer_loops], ids=["outside", "inside"])
@pytest.mark.parametrize("feature", FEATURES)
def test_and_so_it_is_in_parts(feature, forcing):
    x, y = batch()
    model, options = Stacked(7, features=(feature,)).double(), LEAN | {"disable": ["shard"]}
    with forcing():
        report = assert_same_as_eager(model, x.double(), y, **options)
    assert "layers" not in {refusal.rule for refusal in report.refusals}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_stacks(seed):
    assert_same_in_float64(random_stack(seed))


@pytest.mark.parametrize("kinds", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_kinds_of_layer_that_take_turns_make_one_body(kinds, folded):
    assert_same_as_eager(Stacked(5 * kinds, kinds), *batch(256), **LEAN)
    assert counts(folded) in ([3], [4])


def test_the_terms_of_a_loss_are_streamed_and_then_folded(folded):
    report = assert_same_as_eager(Listed(), [batch() for _ in range(8)], **LEAN)
    assert "stream" in fired(report)
    assert counts(folded)[0] >= 6


def clipped_step(t, x, y):
    t.model(x, y).backward()
    nn.utils.clip_grad_norm_(t.model.parameters(), 0.5)
    t.optimizer.step()
    t.optimizer.zero_grad()


@pytest.mark.parametrize("step", [usual_step, pytest.param(clipped_step, marks=pytest.mark.slow)])
def test_a_layers_updates_are_part_of_its_body(step, folded):
    optimizer = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    _, report = assert_trains_like_eager(step, model=partial(Stacked, 7), optimizer=optimizer, steps=3, options=LEAN)
    assert "schedule" in fired(report)
    written_out = report.plans[0].graph
    assert sum(bool(op.writes) for op in folded[-1].ops) < 0.7 * sum(bool(op.writes) for op in written_out.ops)


def planned_without_data(depth, **options):
    with torch.device("meta"):
        model, args = Stacked(depth), batch(1 << 18)
    return lowtide.explain(lowtide.apply_passes(model, strict=True, **WHOLE_BATCH, **options), *args).plans[0]


def test_the_search_and_the_code_to_compile_do_not_grow_with_depth(folded):
    def distinct_segments(plan):
        segments = [part for part in segmented(plan.graph) if isinstance(part, Segment)]
        return {tuple(op.target for op in segment.ops) for segment in segments}

    shallow = planned_without_data(7)
    searched = len(folded[0].ops)
    folded.clear()
    deep = planned_without_data(20)
    assert len(folded[0].ops) == searched
    assert len(deep.graph.ops) > 2 * len(shallow.graph.ops)
    assert len(distinct_segments(deep)) == len(distinct_segments(shallow))
    composed = Model(deep.executor, deep.sizes).estimate(folded[0])
    assert composed.peak == pytest.approx(deep.estimate.peak, rel=0.01)


@pytest.mark.slow
def test_a_byte_budget_holds_when_measured_at_changing_sizes(folded):
    model, budget = Stacked(8), 6 << 20
    eager = working_bytes(lambda: model(*batch(1024)).backward())
    lowtide.apply_passes(model, executor="aten", budget=budget, strict=True, **WHOLE_BATCH)
    for rows in (512, 768, 1024):
        args = batch(rows)
        model(*args).backward()
        model.zero_grad()
        held = sum(tensor.nbytes for tensor in (*model.layers.parameters(), *model.head.parameters(), *args))
        assert held + working_bytes(lambda args=args: model(*args).backward(), settle=False) <= budget < eager / 4
    assert folded[-1].sizes


def test_a_plan_that_cannot_be_written_out_is_searched_again_without_folding(monkeypatch):
    def refuse(graph):
        raise EntangledError("planted")

    monkeypatch.setattr(beam, "unfolded", refuse)
    report = assert_same_as_eager(Stacked(7), *batch(), **LEAN)
    assert report.peak_after < report.peak_before
    assert [refusal.reason for refusal in report.refusals if refusal.rule == "layers"] == [
        "equal layers are planned one by one, which takes longer: planted"
    ]


@pytest.mark.slow
def test_a_plan_that_grows_when_written_out_is_searched_again_without_folding(monkeypatch):
    monkeypatch.setattr(estimate, "in_other_layers", lambda *_: ())
    report = assert_same_as_eager(Stacked(12), *batch(), **LEAN)
    (refusal,) = [refusal for refusal in report.refusals if refusal.rule == "layers"]
    assert refusal.reason.endswith("the layers together need more memory than their body predicts")


@pytest.mark.slow
def test_generated_code_is_right(folded):
    assert_same_as_eager(Stacked(7, features=("dropout", "shared_input")), *batch(), budget="min")
    assert folded


@pytest.mark.slow
def test_recomputing_is_tried_with_only_the_head_sharded_although_the_layers_hide_that_saving():
    with torch.device("meta"):
        work = llama_step(width=2048, layers=16, vocab=128256, batch=4, length=2048)
    plan = lowtide.explain(lowtide.apply_passes(work.step, strict=True, budget="min"), *work.args).plans[0]
    gradients = sum(weight.nbytes for weight in work.model.parameters())
    assert plan.estimate.working < 1.35 * gradients
    assert plan.estimate.seconds < 1.25 * plan.before.seconds


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "joining_wins"), [(1 << 13, False), (1 << 18, True)])
def test_a_budget_joins_neighbours_only_where_their_inputs_outweigh_their_gradients(rows, joining_wins):
    def peak(usual, in_budget):
        with torch.device("meta"):
            model, x = nn.Sequential(*(Residual(4096) for _ in range(32))), torch.empty(rows, 4096)
        compiled = lowtide.apply_passes(lambda x: model(x).sum(), strict=True, budget="min", disable=["shard", "parts"])
        with changed_policy(inputs_per_layer=(usual, in_budget)):
            return lowtide.explain(compiled, x).peak_after

    apart, joined = peak(math.inf, math.inf), peak(1, 1)
    assert joined < apart if joining_wins else apart < joined
    assert peak(math.inf, 1) == min(apart, joined)
