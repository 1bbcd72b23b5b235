"""The memory model's scratch bytes, against what CUDA's kernels ask the allocator for."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gpu.kernels import Watching

pytestmark = pytest.mark.brief

# Counters, and statistics for each row or channel, which the model leaves out.
SLACK = 64 << 10


def assert_known(run, within=0.02):
    """Every call in `run` is predicted, and at least one takes scratch."""
    with torch.device("cuda"), Watching() as watching:
        run()
    wrong = [
        x for x in watching.seen if not x.measured * 0.98 - SLACK <= x.predicted <= x.measured * (1 + within) + SLACK
    ]
    assert not wrong
    assert any(each.measured > SLACK for each in watching.seen)


def trained(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def differentiate(output):
    output.backward(torch.empty_like(output))


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, torch.amax, torch.logsumexp, torch.var_mean, torch.max])
def test_reductions(reduce):
    def run():
        pick = random.Random(0).choice
        for _ in range(25):
            shape = [pick([1, 3, 8]), pick([100, 1024, 5001]), pick([6, 250, 1023, 4096])]
            x = torch.empty(shape, dtype=pick([torch.float32, torch.bfloat16]))
            reduce(pick([x, x.mT]), pick([0, 1, 2]))

    assert_known(run)


@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
@pytest.mark.parametrize(("queries", "keys", "width"), [(1024, 1024, 64), (1000, 500, 40), (1024, 1024, 128)])
def test_attention(backend, queries, keys, width):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("not every card has all three kernels")

    def run():
        key_heads = 8 if backend == "EFFICIENT_ATTENTION" else 2
        shapes = (8, queries), (key_heads, keys), (key_heads, keys)
        tensors = [trained(16, heads, length, width, dtype=torch.bfloat16) for heads, length in shapes]
        with sdpa_kernel(getattr(SDPBackend, backend)):
            differentiate(F.scaled_dot_product_attention(*tensors, enable_gqa=key_heads != 8))

    assert_known(run)


def labels(count):
    return torch.zeros(count, dtype=torch.long)


CALLS = {
    "embedding": lambda: differentiate(F.embedding(labels(8192), trained(50000, 512, dtype=torch.bfloat16))),
    "small embedding": lambda: differentiate(F.embedding(labels(8192), trained(1000, 512))),
    "index": lambda: torch.empty(3000, 32).index_put_([labels(80000)], torch.empty(80000, 65)[:, :32], True),
    "softmax": lambda: differentiate(trained(1000, 4001).softmax(1)),
    "topk": lambda: torch.empty(4804, 4001).topk(5),
    "sort": lambda: torch.empty(100, 50000).sort(),
    "count": lambda: torch.empty(1024, 1024, dtype=torch.bool).sum(1),
    "cumsum": lambda: torch.empty(1024, 1024, dtype=torch.bool).cumsum(1),
    "pool": lambda: F.max_pool2d(torch.empty(4, 4, 256, 256).mT, 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_other_kernels(name):
    assert_known(CALLS[name])


def test_a_tall_layer_norm_is_bounded():
    assert_known(lambda: differentiate(F.layer_norm(trained(131072, 768), [768], trained(768), trained(768))), 0.4)
