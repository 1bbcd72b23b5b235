"""The golden suite fails for each reason that it claims to."""

from dataclasses import replace

import pytest
import torch

from golden.case import Case, Workload
from golden.checks import failures
from golden.observe import Observation
from golden.records import record_of
from golden.stepping import Stepper, eager_and_float64_results
from lowtide.measure.compare import Mismatch, compare
from lowtide.measure.meter import MIB

CASE = Case("example", builder=None, at_most=1 / 5)
SEEN = Observation("aten", ["shard"], ["contract"], 10 * MIB, 10 * MIB, 100 * MIB, mismatches=[], report=None)
RECORD = record_of(CASE, [SEEN, replace(SEEN, executor="inductor")])
ELSEWHERE = RECORD | {"platform": {"torch": "0.0"}}


def peak(mebibytes):
    return {"peak": mebibytes * MIB, "predicted": mebibytes * MIB}


@pytest.mark.parametrize(
    ("change", "here", "elsewhere"),
    [
        ({}, None, None),
        (peak(10.1), None, None),
        (peak(10.3), "peak moved", None),
        (peak(9.7), "peak moved", None),
        (peak(13), "peak moved", "peak moved"),
        ({"fired": []}, "stopped firing: shard", "stopped firing: shard"),
        ({"fired": ["recompute", "shard"]}, "started firing: recompute", None),
        ({"refused": []}, "refusals changed", None),
        ({"predicted": 9.5 * MIB}, "over 2% apart", "over 2% apart"),
        ({"predicted": 9.5 * MIB, "executor": "inductor"}, None, None),
        ({"predicted": 12 * MIB, "executor": "inductor"}, "over 10% apart", "over 10% apart"),
        ({"eager_peak": 49 * MIB}, "over 20% of eager", "over 20% of eager"),
        ({"mismatches": [Mismatch("head.grad", "missing")]}, "head.grad", "head.grad"),
    ],
)
def test_each_departure_is_one_failure(change, here, elsewhere):
    for record, expected in ((RECORD, here), (ELSEWHERE, elsewhere)):
        found = failures(CASE, replace(SEEN, **change), record)
        assert [expected in failure for failure in found] == ([True] if expected else [])


def test_an_unrecorded_case_fails_with_the_command():
    assert failures(CASE, SEEN, None) == ["nothing is recorded: run `python tools/record.py example`"]


def whole_step(scale):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x):
        model(x).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return Workload(model, (torch.randn(16 * scale, 4),), step=step, optimizer=optimizer)


def test_a_step_function_is_judged_by_its_weights_and_optimizer_state():
    case = Case("whole_step", whole_step)
    eager, reference = eager_and_float64_results(case)
    torch.testing.assert_close(eager["0.weight"].double(), reference["0.weight"], rtol=1e-4, atol=1e-6)
    assert compare(Stepper(case.build()).results(), eager, reference) == []
    wrong = Stepper(case.build(), lambda step: lambda x: step(2 * x))
    names = {mismatch.name for mismatch in compare(wrong.results(), eager, reference)}
    assert {"0.weight", "optimizer.0.momentum_buffer"} <= names
