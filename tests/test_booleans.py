"""Booleans that a CPU's generated kernels store are eager's, byte for byte."""

import torch

import lowtide
from lowtide.compat import booleans


def masks(x, counts):
    """From floats, doubles, integers and other masks. The length is no multiple of a vector's."""
    return x > 0, x.double().square() < 1, counts == 3, (x != x) | (counts > 5), (x > 0).T.contiguous()


def test_masks_are_stored_as_zeros_and_ones(monkeypatch):
    lines, store = [], booleans._store
    monkeypatch.setattr(booleans, "_store", lambda *args: lines.append(code := store(*args)) or code)
    inputs = torch.randn(301, 1003).log(), torch.randint(9, (301, 1003))
    with torch._inductor.config.patch(fx_graph_cache=False):
        stored = lowtide.apply_passes(masks, strict=True, disable=["shard", "light_calls"])(*inputs)
    for ours, expected in zip(stored, masks(*inputs), strict=True):
        assert torch.equal(ours.view(torch.uint8), expected.view(torch.uint8))
    assert any("uint8_t" in code.getvalue() for code in lines)
