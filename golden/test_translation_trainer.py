"""The line is on the model and on the criterion, so this case has no one plan to record. It is held to its twin."""

import pytest

import lowtide
from golden.observe import pinned_threads
from golden.stepping import Stepper, eager_and_float64_results
from golden.translation_trainer import BY_HAND, TRAINER
from lowtide.measure.compare import compare
from lowtide.measure.meter import working_bytes
from lowtide.runtime.recording import recording


@pytest.mark.parametrize("executor", ["aten", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_gives_eagers_results_in_less_memory_than_by_hand(executor):
    with pinned_threads():
        step = Stepper(TRAINER.build())
        for part in step.work.model.values():
            lowtide.apply_passes(part, executor=executor, strict=True)
        with recording() as recorded:
            results = step.results()
        assert not compare(results, *eager_and_float64_results(TRAINER))
        assert not [refusal for refusal in recorded.refusals if refusal.rule == "record_output"]
        assert results["output[1]"] > 0  # some words are right only by copying
        assert working_bytes(step) <= working_bytes(Stepper(BY_HAND.build()))
