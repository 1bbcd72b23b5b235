"""Parts, masks, skipped rows and offloaded activations with CUDA's kernels, whose results and arguments differ."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lowtide.policy import changed_policy
from tests.batched import Decoder, Retriever, Segmenter, images, text
from tests.helpers import assert_same_as_eager, fired
from tests.test_masks import CAUSAL, Attention
from tests.test_skip_rows import Head, batch
from tools.fuzz.forcing import forcing_layer_loops, forcing_mask_runs, forcing_parts

pytestmark = pytest.mark.values

PLAIN = {"executor": "aten", "budget": "min", "disable": ["shard", "recompute"]}
KERNELS = {"efficient": SDPBackend.EFFICIENT_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def preferring(kernel):
    """The float64 reference has only the formula."""
    return sdpa_kernel([KERNELS[kernel], SDPBackend.MATH], set_priority=True)


def rules_on_gpu(build, make_batch, dtype=torch.float32, **options):
    with torch.device("cuda"):
        model, args = build().to(dtype), [x.to(dtype) if x.is_floating_point() else x for x in make_batch()]
    return fired(assert_same_as_eager(model, *(x.detach().requires_grad_(x.requires_grad) for x in args), **options))


@pytest.mark.parametrize(
    ("build", "make_batch", "dtype", "executor"),
    [
        pytest.param(
            partial(Decoder, dropout=0.1), partial(text, 7, 24), torch.bfloat16, "aten", marks=pytest.mark.brief
        ),
        (partial(Decoder, 1), partial(text, 5, 16), torch.bfloat16, "inductor"),
        (Retriever, lambda: (text(7, 16)[0], text(7, 24)[0]), torch.float32, "aten"),
        (Segmenter, partial(images, 7), torch.float64, "aten"),
    ],
)
def test_a_model_in_parts(build, make_batch, dtype, executor, cudnn_if_real):
    with forcing_parts(3):
        assert "parts" in rules_on_gpu(build, make_batch, dtype, **PLAIN | {"executor": executor})


@pytest.mark.brief
@pytest.mark.races
def test_layers_in_parts_with_their_inputs_on_the_host():
    options = {"executor": "aten", "budget": "min", "disable": ["shard"], "offload": "activations"}
    with forcing_layer_loops(), changed_policy(smallest_stashed=1024):
        assert {"parts", "offload"} <= rules_on_gpu(
            partial(Decoder, 6), partial(text, 6, 64), torch.bfloat16, **options
        )


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_causal_mask_is_dropped(kernel):
    def build():
        return Attention(lambda n: CAUSAL["comparison"](n).cuda())

    with preferring(kernel):
        assert "causal" in rules_on_gpu(build, lambda: [torch.randn(2, 2, 43, 16)], torch.bfloat16, executor="aten")


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_padded_mask_is_made_in_runs(kernel):
    def padded():
        return *text(2, 203), torch.arange(203) < torch.tensor([[150], [203]])

    with preferring(kernel), forcing_mask_runs():
        assert "mask_runs" in rules_on_gpu(Decoder, padded, torch.bfloat16, **PLAIN)


@pytest.mark.brief
def test_ignored_rows_are_skipped():
    assert "skip_rows" in rules_on_gpu(Head, batch, torch.bfloat16, executor="aten", shard_size=23)
