import pytest

import lowtide
from golden.architectures import ARCHITECTURES
from golden.stepping import Stepper, eager_and_float64_results
from lowtide.measure.compare import assert_same
from lowtide.measure.meter import working_bytes
from tests.integration.common import Peaks, with_aten, with_inductor

# The share of eager's peak that lowtide may use.
AT_MOST = {"clip": 1, "vit": 1, "resnet": 1}
AT_MOST_WITH_A_VOCABULARY = 1 / 2


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_exact_in_less_memory(name):
    case = ARCHITECTURES[name]
    step = Stepper(case.build(), with_aten)
    assert_same(step.results(), *eager_and_float64_results(case))
    peaks = Peaks(working_bytes(Stepper(case.build())), working_bytes(step))
    assert peaks.share <= AT_MOST.get(name, AT_MOST_WITH_A_VOCABULARY)


def test_generated_kernels_keep_batch_statistics_exact_and_images_unpadded():
    case = ARCHITECTURES["resnet"]
    step = Stepper(case.build(), with_inductor)
    assert_same(step.results(), *eager_and_float64_results(case))
    peaks = Peaks(working_bytes(Stepper(case.build())), working_bytes(step))
    assert peaks.share < 3 / 4
    report = lowtide.explain(step.target, *step.work.args, **step.work.kwargs)
    assert peaks.lowtide <= 1.1 * (report.peak_after - report.held)
