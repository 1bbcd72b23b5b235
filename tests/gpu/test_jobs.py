"""The README's jobs keep their peaks."""

import pytest
import torch

import lowtide
from golden.checks import PEAK_TOLERANCE
from golden.jobs import JOBS, recorded_peaks

IN_CI, *OTHERS = ((name, budget) for name in JOBS for budget in ("default", "min"))


@pytest.mark.parametrize(("name", "budget"), [pytest.param(*IN_CI, marks=pytest.mark.brief), *OTHERS])
def test_a_jobs_peak_is_its_record(name, budget):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the plans, and so the records, are those of an H100 or an H200")
    before, job = torch.cuda.memory_allocated(), JOBS[name]
    model = lowtide.apply_passes(job.model(), budget=None if budget == "default" else budget, quiet=True)
    most, _step = job.train(model)  # which keeps the trainer's optimizer alive for the report
    peak = most - before
    assert peak == pytest.approx(recorded_peaks()[f"{name}:{budget}"], rel=PEAK_TOLERANCE)
    assert lowtide.explain(model).peak_after == pytest.approx(peak, rel=0.03)
