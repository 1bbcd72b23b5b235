"""`lowtide.fit` and its command: what a job needs of a card, from tensors without data."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.cli import main


class Stack(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        block = lambda: nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))  # noqa: E731
        self.layers = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x, y):
        for layer in self.layers:
            x = x + layer(x)
        return F.mse_loss(x, y)


def job(rows, depth=6, width=1024):
    with torch.device("meta"):
        return Stack(depth, width), (torch.empty(rows, width), torch.empty(rows, width))


def weights_of(model):
    return sum(each.nbytes for each in model.parameters())


@pytest.fixture(scope="module")
def answer():
    return lowtide.fit(*job(1 << 16), card="4090")


def test_the_three_rows_count_the_whole_job(answer):
    model, (x, _) = job(1 << 16)
    fixed = 4 * weights_of(model) + 2 * x.nbytes  # with AdamW's two moments
    # Eager saves each layer's input and two tensors of four times its width.
    assert answer.eager.peak == pytest.approx(fixed + 6 * 9 * x.nbytes, rel=0.15)
    assert fixed < answer.lowtide.peak < answer.checkpointing.peak < answer.eager.peak / 2
    assert answer.checkpointing.seconds == pytest.approx(4 / 3 * answer.eager.seconds, rel=0.15)
    assert (answer.fits, answer.hosted, answer.lowtide.host) == (True, (), 0)


def test_the_largest_batch_fits_and_a_larger_one_does_not(answer):
    assert lowtide.fit(*job(answer.largest_batch), card="4090").fits
    assert not lowtide.fit(*job(int(1.3 * answer.largest_batch)), card="4090").fits


def test_what_the_card_cannot_hold_goes_to_the_host():
    model, batch = job(4096, depth=16, width=4096)
    found = lowtide.fit(model, batch, card="4090")
    assert (found.fits, found.hosted) == (True, ("optimizer state",))
    assert found.lowtide.host >= 2 * weights_of(model)
    assert found.checkpointing.peak > 4 * weights_of(model) > found.usable


def test_the_optimizer_and_accumulation_count():
    model, batch = job(64, depth=2)
    with_momentum = partial(torch.optim.SGD, momentum=0.9)
    plain, heavy = (lowtide.fit(model, batch, optimizer=each, accumulation=4) for each in ("sgd", with_momentum))
    assert heavy.lowtide.peak - plain.lowtide.peak == pytest.approx(weights_of(model), rel=0.01)
    assert all(each.is_meta and each.grad is None for each in model.parameters())
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"card": "9090"}, "unknown card '9090'"),
        ({"optimizer": "lion"}, "unknown optimizer 'lion'"),
        ({"accumulation": 0}, "accumulation must be"),
        ({"model": Stack(1, 4)}, "without data"),
        ({"model": nn.Bilinear(1024, 1024, 2, device="meta")}, "whose output is its loss"),
    ],
)
def test_bad_input(changes, words):
    model, batch = job(8, depth=1)
    with pytest.raises(ValueError, match=words):
        lowtide.fit(**{"model": model, "args": batch} | changes)


@pytest.fixture
def folder(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 32000} | sizes))
    return str(tmp_path)


@pytest.mark.slow
def test_the_command(folder, capsys):
    assert main(["fit", folder, "--batch", "8", "--length", "1024", "--card", "T4", "--lora", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    logits = 8 * 1024 * 32000 * 4
    assert found["lowtide"]["peak"] < logits < found["checkpointing"]["peak"] < found["eager"]["peak"]
    assert found["largest_batch"] == 8 * found["largest_length"] // 1024 > 8
    assert found["line"] == "lowtide.apply_passes(model)"


@pytest.mark.parametrize(
    ("more", "words"),
    [(["--card", "9090"], "invalid choice"), (["--batch", "0"], "above 0"), (["--length", "1"], "at least 2")],
)
def test_the_command_refuses_bad_settings(folder, more, words, capsys):
    with pytest.raises(SystemExit):
        main(["fit", folder, *more])
    assert words in capsys.readouterr().err


def test_the_command_refuses_a_folder_without_a_model(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["fit", str(tmp_path)])
    assert "cannot read" in capsys.readouterr().err
