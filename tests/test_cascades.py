"""Sums in a CPU's generated kernels are as accurate as eager's."""

import pytest
import torch

import lowtide
from lowtide.measure.compare import assert_same


def sums(x, cube):
    """Along the rows, across them, over everything, and with gaps. No size is a multiple of a vector's."""
    x, cube = x.abs() + 1, cube.abs() + 1
    return x.sum(0), x.mean(1), x.sum(), x[::3, ::2].sum(0), cube.sum((0, 2)), (cube * cube.mT).sum(1), x.exp().sum(1)


@pytest.mark.parametrize("changing", [False, True], ids=["static", "symbolic"])
def test_sums_of_positive_terms(changing):
    compiled = lowtide.apply_passes(sums, strict=True, disable=["shard", "contract"])
    for rows in (4001, 3, 20001) if changing else (4001,):
        inputs = torch.randn(rows, 1003), torch.randn(3, 301, 301)
        if changing:
            torch._dynamo.mark_dynamic(inputs[0], 0)
        assert_same(compiled(*inputs), sums(*inputs), sums(*(each.double() for each in inputs)))
