"""Every case with all its leading sizes symbolic, and with them at 1."""

import pytest

import lowtide
from golden import records
from golden.cases import CASES
from golden.checks import NEGLIGIBLE_BYTES, OTHER_PLATFORM_TOLERANCE
from golden.observe import pinned_threads
from golden.resizing import Resizer
from golden.stepping import Stepper
from lowtide.measure.compare import compare
from lowtide.measure.meter import working_bytes
from lowtide.measure.reference import in_float64, recorded_draws, widen_in_place

# An update alone has no batch.
WITH_INPUTS = [name for name in CASES if not name.startswith("update_")]


def shorter(size):
    """Another size, and an even one, because some batches are pairs. A size of 2 grows, because 1 is not symbolic."""
    return 2 * (2 * size // 5) or 4


def one(size):
    return 1


def same(size):
    return size


class Trio:
    """Eager, eager in float64, and lowtide, which take the same steps."""

    def __init__(self, case):
        self.resizer = Resizer(case)
        self.eager, self.wide, self.ours = self.resizer.work, case.build(), case.build()
        widen_in_place(self.wide.model)
        options = {"strict": True, **case.options, "executor": "aten"}
        self.compiled = lowtide.apply_passes(self.ours.step or self.ours.model, **options)

    def stepper(self, batch, length):
        return Stepper(self.resizer.resized(self.ours, batch, length), lambda _: self.compiled)

    def mismatches(self, batch, length):
        eager, wide = (Stepper(self.resizer.resized(work, batch, length)) for work in (self.eager, self.wide))
        try:
            with recorded_draws() as draws:
                expected = eager.results()
        except ValueError:  # BatchNorm and losses over pairs reject a single row
            assert batch is one
            return []
        for tensor in wide.tensors:
            widen_in_place(tensor)
        with in_float64(draws):
            reference = wide.results()
        return compare(self.stepper(batch, length).results(), expected, reference)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_INPUTS)
def test_case_with_changing_shapes(name):
    case = CASES[name]
    with pinned_threads():
        trio = Trio(case)
        assert not trio.mismatches(shorter, shorter)
        assert not trio.mismatches(one, one)
        if trio.resizer.lengths:
            assert not trio.mismatches(one, shorter)
        large = trio.stepper(same, same)
        large()
        peak = working_bytes(large)
    assert peak <= (1 + OTHER_PLATFORM_TOLERANCE) * records.load(case)["aten"]["peak"] + NEGLIGIBLE_BYTES
