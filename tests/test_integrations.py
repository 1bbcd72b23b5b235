"""What lowtide knows of particular libraries: each description against the unsplit call, and transformers' hook."""

import copy
import importlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.capture import described
from lowtide.measure.meter import working_bytes
from lowtide.policy import changed_policy
from lowtide.search.pick import preferring

OPTIONS = {"executor": "aten", "strict": True}


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def names_in_loops(graph, is_inside=False):
    for op in graph.ops:
        yield from [op.name] * is_inside
        if body := getattr(op.target, "body", None):
            yield from names_in_loops(body, True)


def assert_split_like_the_whole(model, inputs, name, **tolerance):
    """`model` runs one sample at a time, with the op that has `name` in the loop."""

    def results():
        loss = model(*inputs)
        return loss, torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])

    expected = results()
    with changed_policy(part_samples=1), preferring(lambda setting: setting.is_in_parts):
        lowtide.apply_passes(model, **OPTIONS)
        torch.testing.assert_close(results(), expected, **tolerance)
        (plan,) = lowtide.explain(model, *inputs).plans
    assert any(name in each for each in names_in_loops(plan.graph)), (plan.graph, plan.refusals)


def test_nothing_is_loaded_for_a_library_that_is_not():
    program = (
        "import sys, torch, lowtide\n"
        "lowtide.apply_passes(torch.nn.Linear(2, 2), executor='aten')(torch.ones(2))\n"
        "print([name for name in sys.modules if name.startswith(('lowtide.integrations', 'transformers', 'trl'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_adapters_under_checkpointing_are_one_graph(is_reentrant):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, use_cache=False, **sizes))
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": is_reentrant})
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).train()
    expected, tokens = copy.deepcopy(model), torch.randint(50, (4, 8))
    for each in (expected, lowtide.apply_passes(model, **OPTIONS)):
        each(input_ids=tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, expected)))
    assert len(lowtide.explain(model).plans) == 1


def trl_head(model, hidden, targets):
    arguments = 0.7, 32768, 5.0, 1.0, ("entropy", "is_top1"), None, None
    rows = model.layer(hidden).tanh().flatten(0, 1)
    return model.utils._ChunkedLogProbFunction.apply(rows, model.head.weight, None, targets.flatten(), *arguments)


def trl_case(function):
    model = Calling(function, layer=nn.Sequential(nn.Linear(16, 16)), head=nn.Linear(16, 8000, bias=False))
    model.utils = pytest.importorskip("trl.trainer.utils")
    return model, (torch.randn(4, 128, 16), torch.randint(8000, (4, 128)))


def test_trls_head_after_a_graph_gives_the_same_figures_in_less_memory():
    model, inputs = trl_case(trl_head)

    def results():
        scores, entropy, _, _, is_best, _ = model(*inputs)
        return scores, entropy, is_best, torch.autograd.grad((scores + entropy).sum(), [*model.parameters()])

    expected, whole = results(), working_bytes(results)
    lowtide.apply_passes(model.layer, **OPTIONS)
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)
    assert working_bytes(results) < whole / 4


def test_trls_head_inside_a_graph():
    model, inputs = trl_case(lambda *call: sum(trl_head(*call)[:2]).mean())
    assert_split_like_the_whole(model, inputs, "ChunkedLogProbFunction")


@pytest.mark.parametrize("is_nested", [False, True])
def test_bitsandbytes(is_nested):
    layers = pytest.importorskip("bitsandbytes.nn")
    quantised = layers.Linear4bit(64, 128, False, torch.float32, is_nested, "nf4").to("cpu")
    model = Calling(lambda m, x: m.quantised(m.first(x)).tanh().mean(), first=nn.Linear(64, 64), quantised=quantised)
    assert_split_like_the_whole(model, [torch.randn(4, 32, 64)], "gemm_4bit")


class FlashAttnFunc(torch.autograd.Function):
    """flash-attn's interface, since its kernels cannot be built without CUDA. Reading a value ends a graph."""

    @staticmethod
    def forward(ctx, q, k, v, dropout_p, scale, causal, window, softcap, slopes, deterministic, returns, is_trained):
        assert q.isfinite().all().item()
        with torch.enable_grad():
            ctx.inputs = [each.detach().requires_grad_() for each in (q, k, v)]
            heads = (each.transpose(1, 2) for each in ctx.inputs)
            ctx.result = F.scaled_dot_product_attention(*heads, is_causal=causal, enable_gqa=True).transpose(1, 2)
        return ctx.result.detach()

    @staticmethod
    def backward(ctx, gradient):
        return *torch.autograd.grad(ctx.result, ctx.inputs, gradient), *[None] * 9


def test_flash_attention(monkeypatch):
    interface = SimpleNamespace(FlashAttnFunc=FlashAttnFunc, FlashAttnVarlenFunc=type("Packed", (FlashAttnFunc,), {}))
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", interface)

    def attend(model, x):
        q, k, v = model.linear(x).unflatten(-1, (8, 8)).split([4, 2, 2], 2)
        return FlashAttnFunc.apply(q, k, v, 0.0, None, True, (-1, -1), 0.0, None, False, False, True).square().mean()

    assert_split_like_the_whole(Calling(attend, linear=nn.Linear(16, 64)), [torch.randn(4, 32, 16)], "FlashAttnFunc")
    assert not described.described[FlashAttnFunc].when(*[None] * 3, 0.1, None, True, (-1, -1), 0.0, None, False, False)


def liger_block(model, x, cos, sin):
    ops = model.ops
    normed = ops.LigerRMSNormFunction.apply(model.first(x), model.scale, 1e-6, 0.0, "llama", True, None)
    normed = ops.LigerLayerNormFunction.apply(normed, model.scale, model.shift, 1e-6)
    gate, up = (each.contiguous() for each in model.wide(normed).chunk(2, -1))
    gated = ops.LigerSiLUMulFunction.apply(gate + 1, up + 1) + ops.LigerGELUMulFunction.apply(gate * 2, up * 2)
    heads = ((gated * factor).unflatten(-1, (2, 16)).transpose(1, 2) for factor in (1, 2))
    q, k = ops.LigerRopeFunction.apply(*heads, cos, sin, None, 1)
    return (q * k.flip(1)).mean()


def check_liger():
    parts = {"scale": nn.Parameter(torch.rand(16)), "shift": nn.Parameter(torch.rand(16))}
    model = Calling(liger_block, first=nn.Linear(16, 16), wide=nn.Linear(16, 64), **parts)
    model.ops = importlib.import_module("liger_kernel.ops")
    tl = importlib.import_module("triton.language")  # the interpreter has no libdevice
    model.ops.rms_norm.rsqrt = model.ops.layer_norm.rsqrt = lambda x: 1 / tl.sqrt(x)
    model.ops.geglu.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    interpreter = importlib.import_module("triton.runtime.interpreter")  # nor does it make a tensor of a float
    convert, number = interpreter._implicit_cvt, type("Number", (float,), {"to": lambda self, _: float(self)})
    interpreter._implicit_cvt = lambda x: number(x) if type(x) is float else convert(x)
    angles = torch.randn(1, 4, 8).repeat(1, 1, 2)
    assert_split_like_the_whole(model, [torch.randn(3, 4, 16), angles.cos(), angles.sin()], "LigerRopeFunction")


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("triton", "liger_kernel"))), reason="it needs Triton")
def test_liger_in_tritons_interpreter():
    program = "from tests.test_integrations import check_liger; check_liger()"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_a_class_that_is_allowed_in_a_graph_ends_none():
    @torch.compiler.allow_in_graph
    class Part(nn.Sequential):
        """As diffusers marks its attention."""

    model = Calling(lambda m, x: m.part(x).sum(), part=Part(nn.Linear(4, 4), nn.Tanh()))
    report = lowtide.explain(lowtide.apply_passes(model, **OPTIONS), torch.ones(2, 4))
    assert len(report.plans) == 1
    assert not any(refusal.rule == "capture" for refusal in report.refusals)


def test_assignment_to_a_slice_of_a_spectrum_stops_no_split():
    def spectral(model, x):
        modes = torch.fft.rfft(model.linear(x))
        kept = torch.zeros_like(modes)
        kept[..., :4] = torch.einsum("bim,iom->bom", modes[..., :4], model.weight)
        return torch.fft.irfft(kept).square().mean()

    model = Calling(spectral, linear=nn.Linear(32, 32), weight=nn.Parameter(torch.randn(6, 6, 4, dtype=torch.cfloat)))
    assert_split_like_the_whole(model, [torch.randn(4, 6, 32)], "slice_scatter")
