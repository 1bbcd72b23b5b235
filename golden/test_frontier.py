"""What the budgets promise about each other, on every golden case."""

import pytest

import lowtide
from golden.cases import CASES
from golden.stepping import Stepper
from lowtide.compat.symbolic import undisturbed
from lowtide.policy import policy
from lowtide.runtime.recording import recording
from lowtide.search.pick import Goal

QUICK = ("lm_head", "list_summed", "step_clipped_from_factors")


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in CASES])
def test_budgets_keep_their_order(name):
    case = CASES[name]
    step = Stepper(case.build(), lambda target: lowtide.apply_passes(target, **case.options | {"executor": "aten"}))
    with recording() as recorded:
        step()
    run = max(recorded.runs, key=lambda each: each.plan.before.working)

    def plan(budget):
        with undisturbed():
            return run.program.forecast(Goal(budget), run.sizes)

    ample, lowest = plan(1 << 50), plan(1).estimate.peak
    assert ample.estimate.seconds <= policy().free_slowdown * ample.before.seconds or case.options
    assert lowest <= plan("min").estimate.peak <= plan(None).estimate.peak
    assert plan(lowest).estimate.peak == plan(lowest - 1).estimate.peak == lowest
    budgets = [lowest + (max(lowest, ample.estimate.peak) - lowest) * share // 4 for share in range(5)]
    peaks = [plan(budget).estimate.peak for budget in budgets]
    assert all(peak <= budget for peak, budget in zip(peaks, budgets, strict=True))
    assert peaks == sorted(peaks)
