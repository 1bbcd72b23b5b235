"""What trainers do to a head's scores besides a plain loss: edits sample by sample, masks, and targets of their own."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.capture.backend import Backend
from lowtide.lazy import calls, programs
from lowtide.lazy.recorder import memory_of
from lowtide.measure.meter import working_bytes
from lowtide.policy import changed_policy
from lowtide.runtime.recording import recording
from tests.helpers import assert_prepared_same_as_eager

LENGTH, SAMPLES, WIDTH, VOCAB = 16, 24, 8, 2000
WIDE_BYTES = 4 * LENGTH * SAMPLES * VOCAB
OPTIONS = {"executor": "aten", "strict": True, "shard_size": 16}


def compiled(target, **options):
    return lowtide.apply_passes(target, **OPTIONS | options)


@pytest.fixture
def uncompiled_records(monkeypatch):
    """For tests of what a record means. It runs as the Python function that it is."""
    monkeypatch.setattr(programs, "_compiled", lambda function, *_: function)


class Trainer(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.head, self.loss, self.bias = nn.Linear(WIDTH, VOCAB), loss, nn.Parameter(torch.randn(VOCAB))

    def forward(self, hidden, labels):
        return self.loss(self.head(hidden), labels, self.bias)


def batch(length=LENGTH, samples=SAMPLES):
    return torch.randn(length, samples, WIDTH), torch.randint(VOCAB, (length, samples))


def checked_step(loss, *, is_given_too=False):
    """A step of training, whose results have been compared with eager's."""

    def prepare(trainer):
        compiled(trainer.head)
        trainer.loss = compiled(trainer.loss) if is_given_too else trainer.loss
        return trainer

    trainer, args, _ = assert_prepared_same_as_eager(prepare, Trainer(loss), batch(), {}, 0.37)

    def step():
        output = trainer(*args)
        (output[0] if isinstance(output, tuple) else output).backward()
        trainer.zero_grad()

    return step


def refusals_in(step):
    with recording() as recorded:
        step()
    return [refusal for refusal in recorded.refusals if refusal.rule == "record_output"]


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


# --- Edits


def merged_columns(logits, labels, bias):
    logits[..., 0] = -torch.inf
    scores = torch.cat([logits.softmax(-1), bias[:6].sigmoid().expand(*labels.shape, 6)], -1)
    merged = scores.clone()
    for sample in range(labels.shape[1]):
        spare, own = VOCAB + torch.arange(1 + sample % 5), merged[:, sample]
        own.index_add_(1, spare - VOCAB + 1 + sample, own.index_select(1, spare))
        own.index_fill_(1, spare, 0.0)
    return -scores.gather(-1, labels.clamp(min=1)[..., None]).log().mean(), merged.flatten(0, 1).max(1)[0].detach()


def banned_words(logits, labels, _):
    for sample in range(labels.shape[1]):
        logits[:, sample, labels[: 1 + sample % 3, sample]] = -9.0
        logits[sample % 7 :, sample] *= 1 + sample / 9
    return cross_entropy(logits, labels)


def a_loss_for_each_sample(logits, labels, bias):
    logits += bias
    logits.scatter_add_(-1, labels[..., None], bias[labels][..., None])
    log_probs = F.pad(logits, (0, 3)).log_softmax(-1)
    return sum(F.nll_loss(log_probs[:, sample], labels[:, sample]) for sample in range(labels.shape[1]))


def real_tokens(logits, labels, _):
    real = labels % 4 > 0
    return F.cross_entropy(logits.log_softmax(-1)[real], labels[real])


def by_indexing(logits, labels, _):
    return -logits.flatten(0, 1).log_softmax(-1)[torch.arange(labels.numel()), labels.flatten()].mean()


def one_column(logits, labels, _):
    return -logits.softmax(-1)[..., 3].log().mean()


SLOW = [pytest.param(loss, marks=pytest.mark.slow) for loss in (merged_columns, banned_words, a_loss_for_each_sample)]


@pytest.mark.parametrize("loss", [*SLOW, real_tokens, by_indexing, one_column])
def test_the_scores_never_exist(loss):
    step = checked_step(loss)
    assert not refusals_in(step)
    assert working_bytes(step) < WIDE_BYTES / 2


def edit_at_random(scores, bias, draw):
    """One in-place call on some view of `scores`, or one read. `draw` is a `random.Random`."""
    at, some = draw.randrange(4), torch.tensor(draw.sample(range(3), 2))
    views = [
        lambda: scores[:, at],
        lambda: scores[at],
        lambda: scores[at, 0:5:2],
        lambda: scores[..., 3:9][:, at],
        lambda: scores[at].T,
        lambda: scores[at, 2],
        lambda: scores[..., at],
        lambda: scores[1:].transpose(0, 1)[at, :, ::3],
        lambda: scores,
    ]
    view = draw.choice(views)()
    ramp = torch.arange(view.numel(), dtype=view.dtype).view(view.shape).cos()
    actions = [
        lambda: view.mul_(ramp),
        lambda: view.add_(ramp[..., :1], alpha=0.3),
        lambda: view.clamp_(-0.7, 0.8),
        lambda: view[..., 1].fill_(0.25),
        lambda: view[1].zero_(),
        lambda: view[0].copy_(ramp[0]),
        lambda: view.index_fill_(0, some, 0.5),
        lambda: view.index_add_(-1, some, view.index_select(-1, some + 1)),
        lambda: view.scatter_(-1, ramp.argmax(-1, keepdim=True), -0.5),
        lambda: view.index_put_((some,), ramp[:2], accumulate=True),
        lambda: view.__setitem__(ramp > 0.5, 0.1),
        lambda: view.__setitem__(ramp.flatten()[: len(view)] > 0.5, 0.1),
        lambda: view.sub_(bias[: view.shape[-1]]),
        lambda: view.cumsum_(-1),
    ]
    reads = [
        lambda: (2 * view).sin().sum(),
        lambda: (scores[at][some, some + 4] * 2).sin().sum(),
        lambda: view.detach().amax(),
        lambda: view[some].cos().sum(),
        lambda: view[None].expand(2, *view.shape).exp().mean(),
    ]
    if draw.random() < 0.25:
        return draw.choice(reads)()
    draw.choice(actions)()
    return None


@pytest.mark.usefixtures("uncompiled_records")
@pytest.mark.parametrize("seed", range(12))
def test_any_mixture_of_edits_and_reads_is_eagers(seed):
    def play(head):
        draw, bias = random.Random(seed), nn.Parameter(torch.linspace(0, 1, 200, dtype=torch.float64))
        logits = head(hidden)
        scores = (logits.transpose(0, 1) if seed % 2 else logits) * 0.5
        if seed % 4 == 2:  # it gets its gradient from a write
            scores = torch.zeros_like(scores).add_(scores)
        seen = [edit_at_random(scores, bias, draw) for _ in range(16)]
        total = sum(each for each in seen if each is not None) + scores.sin().sum()
        waits = memory_of(scores) is not None
        gradients = torch.autograd.grad(total, [*head.parameters(), bias], allow_unused=True)
        return [seen, total, gradients, scores.detach().numpy()], waits

    hidden, eager = torch.randn(6, 5, WIDTH, dtype=torch.float64), nn.Linear(WIDTH, 200, dtype=torch.float64)
    limits = {"on_demand_bytes": 0, "most_head_runs": 99, "most_structures": 99, "most_copied": 99}
    with changed_policy(traced_edits=seed % 3, **limits):
        actual, waits = play(compiled(copy.deepcopy(eager)))
    torch.testing.assert_close(actual, play(eager)[0])
    assert waits


def test_the_work_for_edits_is_linear_in_the_samples_and_a_second_size_traces_less(monkeypatch):
    traced, made, trace, make = [], [], Backend.__call__, calls.Call.__post_init__

    def counted_trace(backend, module, inputs):
        traced.append(len(module.graph.nodes))
        return trace(backend, module, inputs)

    def counted_make(call):
        make(call)
        made.append(1 + len(call.earlier))

    monkeypatch.setattr(Backend, "__call__", counted_trace)
    monkeypatch.setattr(calls.Call, "__post_init__", counted_make)
    head = compiled(nn.Linear(WIDTH, VOCAB))

    def work(length, samples):
        traced.clear()
        made.clear()
        hidden, labels = batch(length, samples)
        with torch.no_grad():
            merged_columns(head(hidden), labels, torch.zeros(6))
        return sum(traced), sum(made)

    (first_nodes, first_calls), (second_nodes, second_calls) = work(16, 20), work(17, 60)
    assert second_nodes < first_nodes < 80
    assert second_calls <= 3 * first_calls
    assert work(19, 33)[0] == 0


def test_a_record_that_would_take_too_long_to_compile_is_computed():
    def loss(logits, labels, bias):
        for sample in range(labels.shape[1]):
            logits[:, sample] += sample * bias
        return cross_entropy(logits, labels)

    (refusal,) = refusals_in(checked_step(loss))
    assert f"{SAMPLES} of them in place, which would take too long to compile" in refusal.reason


# --- Heads


class OwnMatrix(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(WIDTH, VOCAB))

    def forward(self, hidden, words):
        return (hidden @ self.matrix).softmax(-1)


class Pointer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.gate = nn.Linear(WIDTH, VOCAB), nn.Linear(WIDTH, 1)

    def forward(self, hidden, words):
        generated, gate = self.words(hidden).softmax(-1), self.gate(hidden).sigmoid()
        copied = hidden.new_zeros(*words.shape, VOCAB)
        copied.scatter_add_(-1, words[..., None], 1 - gate)
        return gate * generated + copied


@pytest.mark.parametrize("kind", [OwnMatrix, Pointer])
def test_a_head_that_the_trainer_calls_is_followed(kind):
    class Parts(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = nn.ModuleList([OwnMatrix(), kind()])

        def forward(self, hidden, labels):
            return -self.model[1](hidden, labels).gather(-1, labels[..., None]).log().mean()

    def prepare(parts):
        compiled(parts.model)
        return parts

    parts, args, _ = assert_prepared_same_as_eager(prepare, Parts(), batch(), {}, 0.37)
    assert working_bytes(lambda: parts(*args).backward()) < WIDE_BYTES / 2


# --- Targets


def by_repeating(labels, like):
    targets = torch.full((1, VOCAB), 1e-4).repeat(len(labels), 1).scatter_(1, labels[:, None], 0.8)
    return targets.masked_fill_((labels % 5 == 0)[:, None], 0)


def by_filling(labels, like):
    targets = labels.new_empty(len(labels), VOCAB).float().fill_(1e-4)
    targets[torch.arange(len(labels)), labels] = 0.8
    targets[:, 0] = 0
    if len(padding := (labels % 5 == 0).nonzero()):
        targets.index_fill_(0, padding.squeeze(1), 0.0)
    return targets.detach()


def by_one_hot(labels, like):
    hot = F.one_hot(labels, VOCAB)
    return 0.8 * hot + 1e-4 * (1 - hot)


def from_the_scores(labels, like):
    targets = torch.full_like(like, 1e-4).scatter_(1, labels[:, None], 0.8)
    targets[labels % 5 == 0] = 0
    return targets


class Smoothing(nn.Module):
    def __init__(self, targets):
        super().__init__()
        self.targets = targets

    def forward(self, logits, labels, _):
        log_probs = logits.flatten(0, 1).log_softmax(-1)
        return F.kl_div(log_probs, self.targets(labels.flatten(), log_probs).to(logits.dtype), reduction="sum")


@pytest.mark.parametrize(
    ("targets", "is_given_too"),
    [(by_repeating, True), (by_filling, True), (by_one_hot, True), (from_the_scores, False)],
)
def test_targets_that_are_made_in_sight_never_exist(targets, is_given_too):
    step = checked_step(Smoothing(targets), is_given_too=is_given_too)
    assert not refusals_in(step)
    assert working_bytes(step) < WIDE_BYTES / 2


def test_targets_that_are_made_out_of_sight_are_held_once_and_the_summary_names_their_maker(capfd, monkeypatch):
    monkeypatch.delenv("LOWTIDE_QUIET", raising=False)
    step = checked_step(Smoothing(by_repeating))
    assert WIDE_BYTES < working_bytes(step) < 1.4 * WIDE_BYTES
    (line,) = {line for line in capfd.readouterr().err.splitlines() if line.startswith("lowtide: a step's")}
    assert "[384, 2000] that comes ready-made from" in line
    assert "forward at tests/test_trainers_losses.py" in line.replace(__file__, "tests/test_trainers_losses.py")
    assert "give apply_passes the module or function that makes it too" in line


WRITERS = {
    "an op": lambda targets: targets.zero_,
    ".data": lambda targets: lambda: targets.data.zero_(),
    "a later array": lambda targets: lambda: targets.numpy().fill(0),
    "a later DLPack export": lambda targets: lambda: torch.from_dlpack(targets).zero_(),
    "an earlier array": lambda targets: partial(targets.numpy().fill, 0),
    "an earlier DLPack export": lambda targets: torch.from_dlpack(targets).zero_,
    "an earlier DLPack export of a view": lambda targets: torch.from_dlpack(targets[:]).zero_,
}


@pytest.mark.usefixtures("uncompiled_records")
@pytest.mark.parametrize("name", WRITERS)
def test_a_wide_operand_keeps_its_old_values_whoever_writes_to_it(name):
    eager, (hidden, _) = nn.Linear(WIDTH, VOCAB), batch()
    head, targets = compiled(copy.deepcopy(eager)), torch.rand(LENGTH, SAMPLES, VOCAB)
    head(hidden) + targets  # an earlier step has borrowed it
    expected, write = eager(hidden) + targets, WRITERS[name](targets)
    actual = head(hidden) + targets
    write()
    assert memory_of(actual)
    assert not np.any(targets.numpy())
    torch.testing.assert_close(actual, expected)


@pytest.mark.usefixtures("uncompiled_records")
def test_a_function_that_has_weights_of_its_own_is_compiled_from_its_second_call():
    head, critic, (hidden, _) = compiled(nn.Linear(WIDTH, VOCAB)), nn.Linear(VOCAB, 3), batch()

    def judge(logits):
        return critic(logits).tanh().square().mean()

    ours, runs = compiled(judge), []
    for _ in range(2):
        with recording() as recorded:
            torch.testing.assert_close(ours(head(hidden)), judge(F.linear(hidden, *head.parameters())))
        runs.append(len(recorded.runs))
    assert runs[0] == 0 < runs[1]


@pytest.mark.usefixtures("uncompiled_records")
def test_a_criterion_may_call_compiled_code():
    ours, theirs = compiled(lambda x: x.float().cos()), torch.compile(torch.sin, backend="eager", fullgraph=True)

    def loss(logits, labels, inner=lambda x: x.float().cos(), outer=torch.sin):
        return (logits.logsumexp(-1) * outer(inner(labels))).mean()

    head, (hidden, labels) = compiled(nn.Linear(WIDTH, VOCAB)), batch()
    actual = compiled(loss)(logits := head(hidden), labels, ours, theirs)
    assert memory_of(logits)
    torch.testing.assert_close(actual, loss(F.linear(hidden, *head.parameters()), labels))
