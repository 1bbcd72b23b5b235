"""What planning knows about the card."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend

import lowtide
from lowtide.compat.attention import kernel_of_an_h100
from lowtide.target.gpus import H100, gpu_of
from tests.test_machines import A100, RTX_4090, T4
from tools.dry_gpu import state

pytestmark = pytest.mark.brief


def test_the_cards_properties_give_its_data_sheet():
    cards = {"T4": T4, "RTX 4090": RTX_4090, "A100-SXM4-80GB": A100, "H100 80GB HBM3": H100}
    expected = next((gpu for name, gpu in cards.items() if name in torch.cuda.get_device_name()), None)
    if expected is None:
        pytest.skip("no data sheet for this card")
    own = {"bandwidth": pytest.approx(expected.bandwidth, 0.01), "memory": torch.cuda.mem_get_info()[1]}
    own["name"] = torch.cuda.get_device_name()
    assert vars(gpu_of(torch.device("cuda"))) == vars(expected) | own


def operands(device, dtype, key_heads, masked, width=64, value_width=64, keys=128):
    shapes = (2, 4, 128, width), (2, key_heads, keys, width), (2, key_heads, keys, value_width)
    tensors = [torch.empty(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    return *tensors, torch.empty(2, 1, 128, keys, dtype=torch.bool, device=device) if masked else None


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("dtype", "key_heads"), [(torch.float16, 2), (torch.float32, 2), (torch.float32, 4)])
def test_meta_tensors_get_the_attention_kernel_of_real_ones(dtype, key_heads, masked):
    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, enable_gqa=key_heads != 4).sum()

    def kernels(device):
        report = lowtide.explain(
            lowtide.apply_passes(attend, executor="aten"), *operands(device, dtype, key_heads, masked)
        )
        return {op.name for op in report.plans[0].graph.ops if "attention" in op.name or "softmax" in op.name}

    assert kernels("meta") == kernels("cuda") != set()


def test_the_choice_without_a_card_is_an_h100s():
    if not (state.is_active() and gpu_of(torch.device("cuda")).capability == (9, 0) and torch.__version__ < "2.12"):
        pytest.skip("the rule is that of torch 2.11 on an H100")
    widths = [(64, 64), (12, 12), (10, 10), (256, 256), (512, 512), (192, 128)]
    for dtype, key_heads, masked, (width, value_width), keys in itertools.product(
        [torch.bfloat16, torch.float32, torch.float64], [4, 2], [False, True], widths, [128, 77, 1]
    ):
        call = *operands("cuda", dtype, key_heads, masked, width, value_width, keys), 0.0, not masked
        choice = torch._fused_sdp_choice(*call, enable_gqa=key_heads != 4)
        assert kernel_of_an_h100(*call, key_heads != 4) == SDPBackend(choice), call[0].shape


def test_auto_fits_a_share_of_the_card_and_leaves_room_for_the_optimizers_state():
    """The weights take 128 MiB, and the logits 2 GiB."""
    head, x = nn.Linear(1024, 32768, bias=False, device="cuda"), torch.randn(16384, 1024, device="cuda")
    optimizer = torch.optim.Adam(head.parameters(), fused=True)
    loss_of = lowtide.apply_passes(lambda x: head(x).logsumexp(-1).mean(), budget="auto", executor="aten", strict=True)
    torch.cuda.empty_cache()
    allowed, peaks = torch.cuda.memory_reserved() + (1200 << 20), []
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            head(x)
        for _ in range(3):
            loss_of(x).backward()
            peaks.append(lowtide.explain().plans[0].estimate.peak)
            optimizer.step()
            optimizer.zero_grad()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert peaks[0] == peaks[1] == peaks[2] <= allowed - 2 * head.weight.nbytes


def test_auto_is_the_cards_memory_when_the_largest_input_is_on_the_host():
    model, x = nn.Linear(8, 8, device="cuda"), torch.zeros(4096, 8)
    step = lowtide.apply_passes(lambda x: model(x.cuda()).sum(), budget="auto", executor="aten", strict=True)
    room = torch.cuda.memory_reserved() + (256 << 20)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        assert 0.8 * room < lowtide.explain(step, x).budget < room
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
