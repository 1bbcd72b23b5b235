"""What lowtide says of a job's peak, beside the allocator's own count."""

import pytest
import torch

import lowtide
from lowtide.units import size_text
from tests.test_fit import Stack

pytestmark = pytest.mark.brief

MIB = 1 << 20


@pytest.fixture(autouse=True)
def not_silenced(monkeypatch):
    monkeypatch.delenv("LOWTIDE_QUIET")
    torch.cuda.reset_peak_memory_stats()


def trained(batches=1, after_each=lambda: None):
    with torch.device("cuda"):
        model, x = lowtide.apply_passes(Stack(3, 512), executor="aten", strict=True), torch.ones(8192, 512)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(3):
        for _ in range(batches):
            model(x, x).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_each()
    return lowtide.explain(model)


@pytest.mark.parametrize("batches", [1, 3])
def test_the_line_and_the_report_give_the_allocators_peak(batches, capsys):
    other_model = torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")
    report, peak = trained(batches), torch.cuda.max_memory_allocated()
    assert f"{size_text(peak)}, measured by the GPU's allocator" in capsys.readouterr().err
    assert report.peak_after == pytest.approx(peak, rel=0.03)
    assert next(each.nbytes for each in report.at_peak if each.type == "outside") >= other_model.nbytes


def test_the_users_own_statistics_stay(capsys):
    torch.empty(2048 * MIB, dtype=torch.uint8, device="cuda")
    peak = torch.cuda.max_memory_allocated()
    trained()
    assert torch.cuda.max_memory_allocated() == peak
    assert f"stayed under its earlier peak of {size_text(peak)}" in capsys.readouterr().err


def test_a_user_who_resets_the_peak_at_every_step(capsys):
    peaks = []
    trained(after_each=lambda: (peaks.append(torch.cuda.max_memory_allocated()), torch.cuda.reset_peak_memory_stats()))
    assert f"{size_text(max(peaks[:2]))}, measured" in capsys.readouterr().err
