"""The memory model's scratch bytes, against what the allocator sees of single kernels."""

import pytest
import torch

from lowtide.compat.convolutions import DIRECT
from lowtide.compat.dispatch import tree_leaves
from lowtide.measure.meter import working_bytes
from lowtide.target.scratch import scratch_of_call

aten = torch.ops.aten

# Statistics per row or channel, which the model leaves out.
SLACK = 8 << 10


def assert_bounded(target, *args, within):
    """The prediction is at least the measured peak, and at most `within` times it."""
    results = target(*args)
    predicted = scratch_of_call(torch.device("cpu"), target, args, {}, results)
    predicted += sum(result.nbytes for result in tree_leaves(results) if result is not None)
    measured = working_bytes(lambda: target(*args), settle=False)
    assert measured - SLACK <= predicted <= within * measured


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "window", "stride", "groups", "dtype"),
    [
        (16, 32, 48, 3, 1, 1, torch.float32),
        (16, 3, 32, 7, 2, 1, torch.float32),
        (16, 32, 80, 1, 2, 1, torch.float32),
        (16, 64, 64, 3, 2, 1, torch.float32),
        (16, 20, 28, 3, 1, 1, torch.float32),
        (16, 32, 32, 3, 2, 32, torch.float32),
        (16, 32, 48, 3, 1, 4, torch.float32),
        (1, 8, 12, 3, 1, 1, torch.float32),
        (4, 16, 16, 3, 1, 1, torch.float64),
    ],
)
def test_convolutions(batch, inputs, outputs, window, stride, groups, dtype, layout):
    x = torch.randn(batch, inputs, 24, 24, dtype=dtype).to(memory_format=layout)
    weight = torch.randn(outputs, inputs // groups, window, window, dtype=dtype).to(memory_format=layout)
    geometry = [stride] * 2, [window // 2] * 2, [1, 1], False, [0, 0], groups
    assert_bounded(aten.convolution.default, x, weight, None, *geometry, within=2)
    gradient = aten.convolution(x, weight, None, *geometry)
    assert_bounded(
        aten.convolution_backward.default, gradient, x, weight, None, *geometry, [True, True, False], within=3
    )


@pytest.mark.parametrize(("channels", "side"), [(32, 24), (16, 40), (1, 32)])
@pytest.mark.parametrize("is_direct", [False, True])
def test_convolutions_of_one_volume(channels, side, is_direct):
    x, weight = torch.randn(1, channels, side, side, side), torch.randn(16, channels, 3, 3, 3)
    forward, backward = DIRECT.values() if is_direct else DIRECT
    geometry = [1] * 3, [1] * 3, [1] * 3, False, [0] * 3, 1
    assert_bounded(forward, x, weight, None, *geometry, within=2)
    gradient = aten.convolution(x, weight, None, *geometry)
    assert_bounded(backward, gradient, x, weight, None, *geometry, [True, True, False], within=3)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, 1, 1), (2, 0, 1), (3, 2, 2), (2, 4, 1)])
def test_direct_convolutions_give_torchs_results(is_transposed, stride, padding, dilation):
    x, weight, bias = torch.randn(1, 2, 9, 70, 71), torch.randn(2, 2, 3, 2, 3), torch.randn(2)
    more = (stride - 1) * is_transposed
    geometry = [stride, 1, 1], [padding, 1, 0], [dilation, 1, 2], is_transposed, [more, 0, 0], 1
    gradient = torch.randn_like(aten.convolution(x, weight, bias, *geometry))
    calls = (x, weight, bias, *geometry), (gradient, x, weight, [2], *geometry, [True] * 3)
    for (stock, direct), call in zip(DIRECT.items(), calls, strict=True):
        torch.testing.assert_close(direct(*call), stock(*call), atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("length", [100, 256, 1000])
def test_attention(length):
    q = torch.randn(3, length, 4, 24).transpose(1, 2)
    forward = aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    assert_bounded(forward, q, q, q, 0.0, True, within=1.01)
    output, logsumexp = forward(q, q, q, 0.0, True)
    for gradient in (output, output.contiguous()):
        assert_bounded(backward, gradient, q, q, q, output, logsumexp, 0.0, True, within=1.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_pools_and_reductions(dtype):
    x, ones = torch.randn(6, 32, 20, 20, dtype=dtype), torch.ones(32, dtype=dtype)
    statistics = ones, ones, ones, ones, ones
    assert_bounded(aten.native_batch_norm_backward.default, x, x, *statistics, True, 1e-5, [True] * 3, within=1.01)
    assert_bounded(aten.avg_pool2d.default, x[..., :1].expand(x.shape), [2, 2], within=1.01)
    assert_bounded(aten.max_pool2d_with_indices.default, x, [3, 3], [2, 2], within=1.01)
    assert_bounded(aten.mean.dim, x, [2, 3], within=1.01)
    assert_bounded(aten.logsumexp.default, x.flatten(2), [-1], within=1.01)
    assert_bounded(aten._safe_softmax.default, x, -1, within=1.01)
    assert_bounded(aten.native_dropout.default, x, 0.1, True, within=1.01)
