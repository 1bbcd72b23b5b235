"""The comparison accepts a reordered sum and rejects planted bugs."""

import pytest
import torch

from lowtide.measure.compare import assert_same, compare

ROWS, SHARD = 1000, 96


def weight_gradient(x, weight, target, rows=slice(None)):
    """That of a mean cross-entropy: small numbers, which an absolute tolerance takes for zeros."""
    logits = x[rows] @ weight.T
    return (logits.softmax(-1) - torch.eye(len(weight), dtype=x.dtype)[target[rows]]).T @ x[rows] / ROWS


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float64], ids=str)
def gradients(request):
    x, weight = (0.01 * torch.randn(ROWS, 16)).to(request.param), torch.randn(300, 16).to(request.param)
    target = torch.randint(300, (ROWS,))
    shards = [weight_gradient(x, weight, target, slice(start, start + SHARD)) for start in range(0, ROWS, SHARD)]
    return torch.stack(shards), weight_gradient(x, weight, target), weight_gradient(x.double(), weight.double(), target)


def reasons(actual, eager, reference):
    return " ".join(str(mismatch) for mismatch in compare(actual, eager, reference))


def test_a_reordered_sum_passes(gradients):
    shards, eager, reference = gradients
    assert compare(shards.sum(0), eager, reference) == []


BUGS = {
    "zero": lambda shards: torch.zeros_like(shards[0]),
    "negate": lambda shards: -shards.sum(0),
    "drop the last shard": lambda shards: shards[:-1].sum(0),
    "wrong divisor": lambda shards: shards.sum(0) * 1.05,
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_fails_and_is_named(gradients, bug):
    shards, eager, reference = gradients
    runs = [{"fine": eager, "head": {"grad": grad}} for grad in (BUGS[bug](shards), eager, reference)]
    assert [mismatch.name for mismatch in compare(*runs)] == ["head.grad"]
    with pytest.raises(AssertionError, match=r"head\.grad: RMS error"):
        assert_same(*runs)


def test_one_bad_element_does_not_hide_in_the_rms():
    reference = torch.randn(1_000_000, dtype=torch.float64)
    actual = reference.float()
    actual[-1] += 2e-5
    assert "largest error" in reasons(actual, reference.float(), reference)


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_special_values_must_be_where_eager_has_them(special):
    odd, plain = torch.tensor([1.0, special]), torch.tensor([1.0, 2.0])
    assert compare(odd, odd, odd.double()) == []
    assert "differs from eager in 1 of 2" in reasons(plain, odd, odd.double())
    assert "differs from eager in 1 of 2" in reasons(odd, plain, plain.double())
    assert "RMS error" in reasons(odd * 2, odd, odd.double())


def test_a_mask_value_does_not_loosen_the_rest():
    eager, reference = (torch.tensor([1, torch.finfo(t).min], dtype=t) for t in (torch.float32, torch.float64))
    assert compare(eager, eager, reference) == []
    assert "RMS error" in reasons(eager + 1, eager, reference)
    assert "out of range" in reasons(torch.tensor([1.0, 0.0]), eager, reference)


@pytest.mark.parametrize(
    ("actual", "eager", "reason"),
    [
        (torch.tensor([10**9 + 1]), torch.tensor([10**9]), "1 of 1 elements differ"),
        (torch.tensor([True]), torch.tensor([False]), "1 of 1 elements differ"),
        (torch.zeros(2), None, "a tensor where eager has None"),
        (None, torch.zeros(2), "None where eager has a tensor"),
        (torch.zeros(1, 2), torch.zeros(2), "shape"),
        (torch.zeros(2).double(), torch.zeros(2), "dtype"),
        ([1], [1, 2], "[1]: missing"),
        ([1, 2], [1], "[1]: eager has no such result"),
        (3, 4, "3 where eager has 4"),
        (1.001, 1.0, "RMS error"),
    ],
)
def test_differences_of_kind(actual, eager, reason):
    assert compare(eager, eager, eager) == []
    assert reason in reasons(actual, eager, eager)


def test_empty_tensors_pass():
    assert compare(torch.zeros(0, 3), torch.zeros(0, 3), torch.zeros(0, 3).double()) == []


def test_tensors_inside_other_objects_are_compared():
    class Cache:
        def __init__(self, keys):
            self.keys, self.owner = [keys], self

    assert "keys[0]: RMS" in reasons(Cache(torch.zeros(2)), Cache(torch.ones(2)), Cache(torch.ones(2).double()))
