"""How a GPU's kernels are generated, and what happens where they cannot be."""

import pytest
import torch
import torch.distributed as dist
from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.compat import triton
from lowtide.execute import generated

pytestmark = pytest.mark.brief


@pytest.fixture
def asking_triton_again():
    triton.triton_obstacle.cache_clear()
    yield
    triton.triton_obstacle.cache_clear()


def fail():
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "message"),
    [
        (triton, "has_triton", lambda: False, "not installed"),
        (triton, "triton_backend", fail, "C compiler"),
        (torch._dynamo.device_interface.CudaInterface, "is_bf16_supported", lambda **_: False, "no bfloat16"),
    ],
    ids=["no Triton", "no compiler", "no bfloat16"],
)
def test_where_triton_cannot_compile_the_plan_is_for_aten(
    owner, name, replacement, message, monkeypatch, asking_triton_again
):
    monkeypatch.setattr(owner, name, replacement)
    head, x = torch.nn.Linear(64, 4096, device="cuda"), torch.zeros(512, 64, device="cuda")

    @lowtide.apply_passes(strict=True)
    def loss_of(x):
        with torch.autocast("cuda", torch.bfloat16):  # no input is in bfloat16
            return head(x).logsumexp(-1).mean()

    with pytest.warns(UserWarning, match=message):
        loss_of(x).backward()
    assert lowtide.explain(loss_of, x).plans[0].executor == "aten"


@pytest.mark.parametrize("compiles", ["a segment", "a frame"])
def test_what_compiles_during_backward_has_the_users_settings(compiles, monkeypatch):
    seen, lower = [], generated.Kernels._lower

    def noting(*args):
        seen.append(config.max_fusion_size)
        return lower(*args)

    x = torch.zeros(77, 33 if compiles == "a segment" else 35, device="cuda", requires_grad=True)
    compiled = lowtide.apply_passes(lambda x: (x * 2).sin().sum(), strict=True)
    if compiles == "a segment":
        monkeypatch.setattr(generated.Kernels, "footprint", lambda *_: None)  # so planning compiles nothing
        loss = compiled(x)
    else:
        loss = checkpoint(lambda x: compiled(x) if torch.is_grad_enabled() else x.sum(), x, use_reentrant=True)
    monkeypatch.setattr(generated.Kernels, "_lower", noting)
    with config.patch(max_fusion_size=63):
        loss.backward()
    assert set(seen) == {63}


def test_replicas_do_not_tune_their_reductions_by_the_clock(monkeypatch):
    tuned, tune = [], CachingAutotuner.autotune_to_one_config

    def noting(kernel, *args, **kwargs):
        tuned.append(kernel.fn.__name__)
        return tune(kernel, *args, **kwargs)

    def tuned_reductions():
        tuned.clear()
        torch.compiler.reset()
        lowtide.apply_passes(lambda x: (x * x.T).sum(1), strict=True)(torch.zeros(3000, 3000, device="cuda"))
        return [name for name in tuned if name.startswith(("triton_red", "triton_per"))]

    monkeypatch.setattr(CachingAutotuner, "autotune_to_one_config", noting)
    with config.patch(force_disable_caches=True):
        assert tuned_reductions()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        try:
            assert not tuned_reductions()
        finally:
            dist.destroy_process_group()
