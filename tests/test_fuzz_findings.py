"""One test for each kind of fault that the fuzzer or a differential test has found."""

import torch

import lowtide


def test_a_write_to_a_float64_scalar_is_kept():
    total = torch.zeros((), dtype=torch.float64)

    @lowtide.apply_passes(executor="aten", strict=True)
    def add(x):
        total.add_(x.sum())

    add(torch.ones(3))
    add(torch.ones(3))
    assert total == 6
