"""Convolutional networks run on tiles, through their norms, and give eager's results."""

import copy

import pytest
import torch
from torch import nn

import lowtide
from lowtide.measure.meter import working_bytes
from tests.helpers import assert_same_as_eager, fired
from tests.spatial import Stripes, UNet, classified, segmented
from tests.test_parts import EXECUTORS, LEAN, peak_of
from tools.fuzz.forcing import forcing_tiles


def tiles_of(report):
    return " ".join(each.detail for each in report.rewrites if each.rule == "tiles")


def checked(model, image, labels, **options):
    """In float64. These gradients have so few elements that in float32 eager's own error is often small by chance."""
    return assert_same_as_eager(model.double(), image.double(), labels, **LEAN | options)


@pytest.fixture
def in_tiles():
    with forcing_tiles():
        yield


@pytest.mark.parametrize("executor", EXECUTORS)
def test_halos_are_composed_through_a_chain(in_tiles, executor):
    report = checked(Stripes(), *classified(61, 47), executor=executor)
    assert tiles_of(report).startswith("2 loops over tiles")
    assert min(loop.shards for loop in report.loops) > 1


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("padding", ["zeros", "replicate", "circular"])
def test_padding_modes(in_tiles, executor, padding):
    assert tiles_of(checked(Stripes(4, padding), *classified(41, 30), executor=executor))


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
    report = checked(UNet(len(shape), **settings), *segmented(*shape, batch=2), executor=executor)
    assert "over tiles" in tiles_of(report)
    assert [each for each in report.refusals if each.rule == "tiles"] == []


@pytest.mark.parametrize("executor", EXECUTORS)
def test_batch_norm_spans_the_parts_of_a_batch(in_tiles, executor):
    report = checked(UNet(norm="batch"), *segmented(8, 8, batch=11), executor=executor)
    assert "over parts of the batch" in tiles_of(report)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(("shape", "norm"), [((38, 26), "batch"), ((10, 14, 12), "group")])
def test_float32_is_as_accurate_as_eager_over_many_batches(in_tiles, executor, shape, norm):
    eager = UNet(len(shape), norm)
    exact, ours = copy.deepcopy(eager).double(), copy.deepcopy(eager)
    lowtide.apply_passes(ours, strict=True, budget="min", executor=executor)

    def gradients(model, image, labels):
        return torch.autograd.grad(model(image, labels), list(model.parameters()))

    errors = torch.zeros(2, len(list(eager.parameters())), dtype=torch.float64)
    for image, labels in (segmented(*shape) for _ in range(16)):
        truth = gradients(exact, image.double(), labels)
        found = (zip(gradients(model, image, labels), truth, strict=True) for model in (ours, eager))
        errors += torch.tensor([[(x - y).square().sum() for x, y in pairs] for pairs in found])
    assert (errors[0] / errors[1]).sqrt().max() < 2


def test_frozen_norms_end_no_loop(in_tiles):
    model = Stripes()
    model.first = nn.Sequential(model.first, nn.BatchNorm2d(8).eval())
    assert tiles_of(checked(model, *classified(41, 30))).startswith("2 loops")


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


@pytest.mark.parametrize("side", [256, 810])
def test_one_budget_serves_ten_times_the_pixels(side):
    batch, working = classified(side, side), 4 << 20
    model = lowtide.apply_passes(Stripes(), strict=True, executor="aten", budget=batch[0].nbytes + working)
    assert peak_of(model, *batch) <= working < peak_of(Stripes(), *batch) / 4


def test_what_crosses_a_norm_can_wait_on_the_host(in_tiles):
    report = checked(UNet(), *segmented(64, 64), offload="activations")
    assert {"tiles", "offload"} <= fired(report)


def test_an_op_without_a_stencil_is_named(in_tiles):
    model = UNet()
    model.inner.append(nn.AdaptiveAvgPool2d((22, 18)))
    report = checked(model, segmented(24, 20)[0], segmented(22, 18)[1])
    assert any(each.rule == "tiles" and "adaptive_avg_pool2d needs all of" in each.reason for each in report.refusals)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_small_volume_is_convolved_without_writing_out_its_windows(executor):
    model = nn.Sequential(nn.Conv3d(16, 16, 3, padding=1), nn.SiLU(), nn.ConvTranspose3d(16, 16, 3))
    volume, options = torch.randn(1, 16, 14, 14, 14), {"executor": executor, "disable": ["tiles"], "strict": True}
    ours = lowtide.apply_passes(copy.deepcopy(model), **options)
    peaks = [working_bytes(lambda each=each: each(volume).sum().backward()) for each in (model, ours)]
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (ours, model)), atol=0.05, rtol=1e-4)
    assert "direct_convolutions" in fired(lowtide.explain(ours, volume))
    assert peaks[1] < peaks[0] / 2
