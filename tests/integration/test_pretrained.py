"""Pretrained models: a classifier that is fine-tuned on crops of a photograph, and the demo's language model."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import lowtide
from golden.checks import PEAK_TOLERANCE
from golden.jobs import recorded_peaks
from golden.observe import pinned_threads
from lowtide.demo.run import SYSTEMS
from lowtide.demo.task import load_task
from lowtide.demo.training import MIN_STEPS, train
from tests.integration.common import assert_trains_like_eager

transformers = pytest.importorskip("transformers")
cbook, image = pytest.importorskip("matplotlib.cbook"), pytest.importorskip("matplotlib.image")

SIDE, CROPS, STEPS = 128, 8, 3


def crops(seed):
    """Each is labelled with the half of the photograph that it comes from."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photograph = torch.tensor(image.imread(file, "jpg")).permute(2, 0, 1) / 64 - 2
    corners = torch.randint(512 - SIDE, (CROPS, 2), generator=torch.Generator().manual_seed(seed))
    images = torch.stack([photograph[:, top : top + SIDE, left : left + SIDE] for top, left in corners.tolist()])
    return images, (corners[:, 0] > 256 - SIDE // 2).long()


def fine_tune(model, prepare):
    prepare(model).train()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step(images, labels):
        loss = F.cross_entropy(model(images.to(model.dtype)).logits, labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses = torch.stack([step(*crops(seed)) for seed in range(STEPS)])
    with torch.no_grad():
        evaluation = model.eval()(crops(STEPS)[0].to(model.dtype)).logits
    state = model.train().state_dict()
    assert {int(count) for name, count in state.items() if name.endswith("num_batches_tracked")} != {0}
    return {"losses": losses, "evaluation": evaluation, **state}, partial(step, *crops(0))


@pytest.mark.parametrize("executor", ["aten", "inductor"])
def test_resnet_50_gets_eagers_weights_statistics_and_evaluation(executor):
    build = partial(transformers.AutoModelForImageClassification.from_pretrained, "microsoft/resnet-50")
    prepare = partial(lowtide.apply_passes, executor=executor, strict=True)
    assert assert_trains_like_eager(build, fine_tune, prepare).share < 1


def test_the_demos_peak_is_its_record():
    with pinned_threads():
        run = train(load_task("distilbert/distilgpt2"), SYSTEMS["lowtide"], MIN_STEPS, "cpu")
    assert run.peak == pytest.approx(recorded_peaks()["demo"], rel=PEAK_TOLERANCE)
