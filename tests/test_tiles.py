"""Convolutional networks run on tiles, through their norms, and give eager's results."""

import copy

import pytest
import torch

import lowtide
from lowtide.measure.meter import working_bytes
from tests.helpers import assert_same_as_eager, fired
from tests.spatial import Stripes, UNet, classified, segmented
from tools.fuzz.forcing import forcing_tiles

LEAN = {"budget": "min", "executor": "aten"}
EXECUTORS = ["aten", pytest.param("inductor", marks=pytest.mark.slow)]


def tiles_of(report):
    return " ".join(each.detail for each in report.rewrites if each.rule == "tiles")


def peak_of(model, *batch):
    def step():
        model(*batch).backward()
        model.zero_grad()

    return working_bytes(step)


@pytest.fixture
def in_tiles():
    with forcing_tiles():
        yield


@pytest.mark.parametrize("executor", EXECUTORS)
def test_halos_are_composed_through_a_chain(in_tiles, executor):
    report = assert_same_as_eager(Stripes(), *classified(61, 47), budget="min", executor=executor)
    assert tiles_of(report).startswith("2 loops over tiles")
    assert min(loop.shards for loop in report.loops) > 1


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("padding", ["zeros", "replicate", "circular"])
def test_padding_modes(in_tiles, executor, padding):
    assert tiles_of(assert_same_as_eager(Stripes(4, padding), *classified(41, 30), budget="min", executor=executor))


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((38, 26), {"norm": "batch", "upsampling": "bilinear"}),
        ((38, 26), {"norm": "group", "upsampling": "nearest", "dropout": 0.2}),
        ((10, 14, 12), {"norm": "instance"}),
        ((202,), {"norm": "none"}),
    ],
    ids=["batch", "group", "instance", "none"],
)
def test_statistics_are_taken_over_all_tiles(in_tiles, executor, shape, settings):
    model = UNet(len(shape), **settings)
    report = assert_same_as_eager(model, *segmented(*shape, batch=2), budget="min", executor=executor)
    assert "over tiles" in tiles_of(report)
    assert [each for each in report.refusals if each.rule == "tiles"] == []


@pytest.mark.parametrize("executor", EXECUTORS)
def test_batch_norm_spans_the_parts_of_a_batch(in_tiles, executor):
    report = assert_same_as_eager(UNet(norm="batch"), *segmented(8, 8, batch=11), budget="min", executor=executor)
    assert "over parts of the batch" in tiles_of(report)


def test_under_autocast(in_tiles):
    class Mixed(UNet):
        forward = torch.autocast("cpu")(UNet.forward)

    assert "tiles" in fired(assert_same_as_eager(Mixed(), *segmented(24, 20), **LEAN))


@pytest.mark.parametrize("upsampling", ["transposed", "bilinear"])
def test_images_of_changing_sizes(in_tiles, upsampling):
    eager = UNet(upsampling=upsampling).double()
    model = lowtide.apply_passes(copy.deepcopy(eager), strict=True, **LEAN)
    for shape in ((24, 20), (30, 26), (36, 22)):
        image, labels = segmented(*shape)
        for each in (eager, model):
            each(image.double(), labels).backward()
        torch.testing.assert_close([x.grad for x in model.parameters()], [x.grad for x in eager.parameters()])
    assert "tiles" in fired(lowtide.explain(model))


def test_a_whole_step(in_tiles):
    def trained(prepare):
        torch.manual_seed(0)
        model, batch = UNet(norm="batch").double(), segmented(24, 20)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(image, labels):
            model(image.double(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

        step = prepare(step)
        step(*batch), step(*batch)
        return step, model.state_dict(), batch

    step, found, batch = trained(lambda step: lowtide.apply_passes(step, strict=True, **LEAN))
    torch.testing.assert_close(found, trained(lambda step: step)[1])
    assert "tiles" in fired(lowtide.explain(step, *batch))


def test_the_memory_does_not_grow_with_the_image():
    peaks = []
    for side in (384, 1216):
        model = lowtide.apply_passes(Stripes(), strict=True, **LEAN)
        peaks.append(peak_of(model, *classified(side, side)))
    assert peaks[0] < peak_of(Stripes(), *classified(384, 384)) / 4
    assert peaks[1] < 1.5 * peaks[0]


def test_what_crosses_a_norm_can_wait_on_the_host(in_tiles):
    report = assert_same_as_eager(UNet(), *segmented(64, 64), offload="activations", **LEAN)
    assert {"tiles", "offload"} <= fired(report)


def test_an_op_without_a_stencil_is_named(in_tiles):
    model = UNet()
    model.inner.register_forward_hook(lambda _, __, result: result.cumsum(2) / 8)
    report = assert_same_as_eager(model, *segmented(24, 20), **LEAN)
    assert any(each.rule == "tiles" and each.reason.startswith("cumsum needs all of") for each in report.refusals)
