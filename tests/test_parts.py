"""A model, or each of its layers, runs on one part of the batch at a time, and gives eager's results."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.graph.layers.unfold import unfolded
from lowtide.measure.meter import working_bytes
from lowtide.search import beam
from tests.batched import VOCABULARY, WIDTH, Decoder, Encoder, Preferences, Retriever, Segmenter, images, text
from tests.helpers import assert_same_as_eager, fired
from tools.fuzz.forcing import forcing_layer_loops, forcing_parts

LEAN = {"budget": "min", "executor": "aten"}
# A quicker search, for the tests that are not about what happens within a part.
PLAIN = {"disable": ["shard", "recompute"]}
EXECUTORS = ["aten", pytest.param("inductor", marks=pytest.mark.slow)]


def parts_of(report):
    return " ".join(each.detail for each in report.rewrites if each.rule == "parts")


def peak_of(model, *batch):
    def step():
        model(*batch).backward()
        model.zero_grad()

    return working_bytes(step)


@pytest.fixture
def in_parts():
    """Parts of three samples, which leaves the last one short."""
    with forcing_parts(3):
        yield


@pytest.fixture
def layers_outside():
    with forcing_layer_loops():
        yield


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_the_loss_and_the_masks_are_the_whole_batchs(in_parts, executor, dropout):
    report = assert_same_as_eager(Decoder(dropout=dropout), *text(), budget="min", executor=executor)
    assert parts_of(report).startswith("forward and backward run in")
    assert "defer_scale" in fired(report)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolutions_pools_and_group_norms(in_parts, executor, memory_format):
    model, (x, y) = Segmenter().double().to(memory_format=memory_format), (each.double() for each in images())
    x = x.contiguous(memory_format=memory_format).requires_grad_()
    report = assert_same_as_eager(model, x, y, **PLAIN, executor=executor)
    assert parts_of(report).startswith("forward and backward run in")


@pytest.mark.parametrize("executor", EXECUTORS)
def test_batch_norm_in_training_is_refused(in_parts, executor):
    report = assert_same_as_eager(Segmenter(nn.BatchNorm2d), *images(), **PLAIN, executor=executor)
    assert any(each.rule == "parts" and "batch norm" in each.reason for each in report.refusals)


def test_frozen_batch_norm_is_no_obstacle(in_parts):
    report = assert_same_as_eager(Segmenter(nn.BatchNorm2d).eval(), *images(), **LEAN, **PLAIN)
    assert parts_of(report).startswith("forward and backward run in")


class TimeFirst(nn.Module):
    """torch's own layers merge the batch into the tokens as the inner factor."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 2, 64, 0.0, "gelu") for _ in range(2)))

    def forward(self, x, y):
        return (self.layers(x) - y).square().mean()


def test_the_batch_need_not_be_the_first_dimension(in_parts):
    report = assert_same_as_eager(TimeFirst(), torch.randn(48, 13, WIDTH), torch.randn(48, 13, WIDTH), **LEAN, **PLAIN)
    assert report.loops[0].extent == 13


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(("dropout", "pool"), [(0.0, torch.mean), (0.2, torch.mean), (0.0, torch.amax)])
def test_in_batch_negatives_take_two_passes(in_parts, executor, dropout, pool):
    batch = text(21, 32)[0], text(21, 64)[0]
    report = assert_same_as_eager(Retriever(dropout, pool), *batch, **PLAIN, executor=executor)
    assert parts_of(report).startswith("forward runs in")
    assert "then forward and backward run in" in parts_of(report)


@pytest.mark.slow
def test_deep_towers_that_share_their_weights_are_folded(in_parts, monkeypatch):
    stacks = []
    monkeypatch.setattr(beam, "unfolded", lambda graph: stacks.extend(graph.stacks) or unfolded(graph))
    assert_same_as_eager(Retriever(depth=8).double(), text(7, 16)[0], text(7, 24)[0], **PLAIN, executor="aten")
    assert len(stacks) == 4  # two towers in each pass


def test_towers_may_have_batches_of_different_sizes(in_parts):
    report = assert_same_as_eager(Retriever(), text(14)[0], text(28)[0], **PLAIN, executor="aten")
    assert {14, 28} <= {loop.extent for loop in report.loops}


def test_preference_pairs_take_two_passes(in_parts):
    report = assert_same_as_eager(Preferences(), text(10)[0], text(10)[0], **PLAIN, executor="aten")
    assert "then forward and backward run in" in parts_of(report)


def test_a_loss_outside_the_graph_takes_two_passes(in_parts):
    report = assert_same_as_eager(Encoder(dropout=0.1), text(21)[0], **PLAIN, executor="aten")
    assert "then forward and backward run in" in parts_of(report)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(("samples", "length", "dropout"), [(6, 128, 0.1), (1, 700, 0)], ids=["sequences", "tokens"])
def test_a_layer_runs_in_parts(layers_outside, executor, samples, length, dropout):
    tokens = text(samples, length)[0]
    model = Decoder(6, dropout)
    report = assert_same_as_eager(model, tokens, tokens.roll(1, 1), budget="min", executor=executor, disable="shard")
    assert parts_of(report).startswith("each layer")


class Autocast(Decoder):
    def forward(self, *batch):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(*batch)


@pytest.mark.parametrize("build", [Autocast, lambda: Decoder().bfloat16()], ids=["autocast", "bfloat16"])
def test_many_parts_in_16_bits(in_parts, build):
    assert "forward and backward run in" in parts_of(assert_same_as_eager(build(), *text(48), **LEAN, **PLAIN))


class Cancelling(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 256), nn.Linear(256, WIDTH)

    def forward(self, x, signs):
        return (self.down(self.up(x).tanh()).float() * signs).square().mul(signs).sum()


def test_16_bit_terms_are_added_before_they_are_rounded(in_parts):
    x = torch.randn(1, 64, WIDTH).repeat(16, 1, 1).bfloat16()
    x[-1, 1:] = x[0, 1:].flip(0)
    x[-1, 0] = 1
    signs = torch.tensor([1.0, -1.0]).repeat(8).view(16, 1, 1)
    assert "parts" in fired(assert_same_as_eager(Cancelling().bfloat16(), x, signs, **LEAN, **PLAIN))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_padded_batches_of_changing_size_add_into_one_gradient(in_parts, executor):
    eager = Decoder().double()
    model = lowtide.apply_passes(copy.deepcopy(eager), **PLAIN, executor=executor, strict=True)
    for samples, length in [(12, 64), (9, 56), (14, 72), (5, 64), (2, 40)]:
        present = torch.arange(length) < torch.linspace(length / 2, length, samples)[:, None]
        batch = *text(samples, length), present
        losses = [each(*batch) for each in (model, eager)]
        sum(losses).backward()
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(
            *([p.grad for p in each.parameters()] for each in (model, eager)), rtol=1e-5, atol=1e-9
        )
    assert "parts" in fired(lowtide.explain(model, *text(13, 60), torch.ones(13, 60, dtype=torch.bool)))


def test_a_second_backward_and_an_infinite_one(in_parts):
    eager, batch = Decoder(dropout=0.1).double(), text()
    model = lowtide.apply_passes(copy.deepcopy(eager), **LEAN, **PLAIN, strict=True)
    found = []
    for each in (model, eager):
        torch.manual_seed(1)
        loss = each(*batch)
        scales = (2.0, -3.0, torch.inf)
        found.append(
            [torch.autograd.grad(loss * scale, list(each.parameters()), retain_graph=True) for scale in scales]
        )
    torch.testing.assert_close(found[0][:2], found[1][:2], rtol=1e-5, atol=1e-9)
    assert [x.isfinite().all() for x in found[0][2]] == [x.isfinite().all() for x in found[1][2]]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_whole_step_updates_once(in_parts, executor):
    def step_of(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(*batch):
            (loss := model(*batch)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    eager = Decoder().double()
    model = copy.deepcopy(eager)
    steps = lowtide.apply_passes(step_of(model), **PLAIN, executor=executor, strict=True), step_of(eager)
    for batch in (text(), text(), text()):
        torch.testing.assert_close(*(step(*batch) for step in steps))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert "forward and backward run in" in parts_of(lowtide.explain(steps[0], *text()))


def test_ten_times_the_batch_adds_only_values_for_each_token(in_parts):
    length, peaks = 128, []
    for samples in (8, 80):
        torch.compiler.reset()
        peaks.append(peak_of(lowtide.apply_passes(Decoder(), **LEAN, **PLAIN), *text(samples, length)))
    assert peaks[1] - peaks[0] < 72 * length * 48  # one hidden state alone has 128 bytes for each token


@pytest.mark.parametrize("budget", [2 << 20, pytest.param(6 << 20, marks=pytest.mark.slow)])
def test_a_byte_budget_holds(budget):
    model, batch = Decoder(depth=6), text(16, 128)
    held = sum(x.nbytes for x in (*model.parameters(), *model.buffers(), *batch))
    assert held + peak_of(lowtide.apply_passes(model, budget=budget, executor="aten"), *batch) <= budget


class Checkpointed(Decoder):
    """Each layer is checkpointed, and the head runs on eight shards, as a fine-tuning library would have it."""

    def forward(self, tokens, labels):
        x = self.encoder.words(tokens)
        for block in self.encoder.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        shards = zip(x.flatten(0, 1).chunk(8), labels.flatten().chunk(8), strict=True)
        total = sum(checkpoint(self.loss_of, *shard, use_reentrant=False) for shard in shards)
        return total / self.class_weights[labels[labels >= 0]].sum()

    def loss_of(self, x, labels):
        return F.cross_entropy(
            F.linear(x, self.encoder.words.weight) / WIDTH, labels, self.class_weights, reduction="sum"
        )


@pytest.mark.parametrize("depth", [pytest.param(3, marks=pytest.mark.slow), 8])
def test_recomputing_alone_reaches_checkpointing_with_a_sharded_head(depth):
    model, batch = Decoder(depth), text(8, 128)
    held = sum(x.nbytes for x in (*model.parameters(), *model.buffers(), *batch))
    by_hand = peak_of(Checkpointed(depth), *batch)
    assert (
        peak_of(lowtide.apply_passes(model, budget=held + by_hand, executor="aten", disable="parts"), *batch) <= by_hand
    )


class Marked(Decoder):
    """Each layer is checkpointed. Inside the checkpoint it may change a `setting`."""

    def __init__(self, depth, setting=None):
        super().__init__(depth)

        def scoped(run, *args):
            if setting is None:
                return run(*args)
            old, setting.value = setting.value, [setting.value]
            result = run(*args)
            if setting.restores:
                setting.value = old
            return result

        for block in self.encoder.blocks:
            block.forward = partial(checkpoint, scoped, block.forward, use_reentrant=False)


def test_checkpoints_with_nothing_between_them_are_repeated_one_at_a_time():
    model, batch = Marked(3), text(8, 128)
    eager = peak_of(model, *batch)
    assert peak_of(lowtide.apply_passes(model, executor="aten", disable=lowtide.options.RULES), *batch) <= 1.1 * eager


class Setting:
    def __init__(self, restores):
        self.value, self.restores = None, restores


def test_checkpointed_code_may_set_an_attribute_and_restore_it():
    setting = Setting(restores=True)
    report = lowtide.explain(lowtide.apply_passes(Marked(2, setting), executor="aten", **PLAIN), *text())
    assert (len(report.plans), setting.value) == (1, None)
    assert not [each for each in report.refusals if each.rule == "capture"]


@pytest.mark.filterwarnings("ignore::lowtide.LowtideWarning")
def test_a_write_that_checkpointed_code_leaves_is_repeated_as_in_eager():
    ours, theirs = Setting(restores=False), Setting(restores=False)
    lowtide.apply_passes(Marked(2, ours), executor="aten", **PLAIN)(*text()).backward()
    Marked(2, theirs)(*text()).backward()
    assert ours.value == theirs.value == [[[[None]]]]


@pytest.mark.slow
def test_the_users_checkpoints_do_not_cost_the_saving():
    batch = text(16, 128)
    marked, plain = (peak_of(lowtide.apply_passes(build(6), **LEAN), *batch) for build in (Marked, Decoder))
    assert marked <= 1.05 * plain


def test_a_bad_token_raises_before_any_part_runs(in_parts):
    tokens, labels = text()
    model = lowtide.apply_passes(Decoder(), **LEAN, **PLAIN)
    with pytest.raises(IndexError):
        model(tokens.index_fill(0, torch.tensor([9]), VOCABULARY), labels)
