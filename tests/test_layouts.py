"""Generated code gives each output the shape and the strides that the graph declares."""

import pytest
import torch

from lowtide.execute import generated as kernels
from lowtide.graph.ir import Value, call
from lowtide.target.segments import Segment

aten = torch.ops.aten


def run_segment(x):
    """The graph declares the product by columns, where Inductor would lay it out like `x`."""
    source = Value("x", (6, 8), (8, 1), torch.float32)
    product = call(aten.mul.Tensor, source, 2, result=source.like(stride=(1, 6)))
    total = call(aten.sum.dim_IntList, product.result, [0], True, result=source.like(shape=(1, 8)))
    segment = Segment((product, total), (source,), (product.result, total.result))
    return kernels.kernels_for(segment, (), strict=True)([x], {})


@pytest.mark.parametrize(
    "fault", [lambda x: x, torch.squeeze, torch.Tensor.contiguous], ids=["none", "rank", "strides"]
)
def test_whatever_inductor_returns(fault, monkeypatch):
    generate = kernels.Kernels._generate

    def faulty(*args):
        conditions, run, trace = generate(*args)
        return conditions, lambda *given: list(map(fault, run(*given))), trace

    monkeypatch.setattr(kernels, "_shared", {})
    monkeypatch.setattr(kernels.Kernels, "_generate", faulty)
    x = torch.arange(48.0).view(6, 8)
    product, total = run_segment(x)
    assert (product.stride(), total.shape, total.stride()) == ((1, 6), (1, 8), (8, 1))
    assert torch.equal(product, 2 * x)
    assert torch.equal(total, 2 * x.sum(0, keepdim=True))
