"""A loss outside the compiled code gives eager's results, and the logits never exist."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide import errors
from lowtide.lazy import programs
from lowtide.lazy.recorder import memory_of
from lowtide.lazy.tensor import LazyTensor
from lowtide.measure.meter import working_bytes
from lowtide.policy import changed_policy
from lowtide.runtime.recording import recording
from tests.helpers import assert_prepared_same_as_eager, assert_same_as_eager, fired

ROWS, LENGTH, WIDTH, VOCAB = 4, 256, 16, 2000
LOGITS_BYTES = 4 * ROWS * LENGTH * VOCAB
OPTIONS = {"executor": "aten", "strict": True}


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        return self.head(self.mix(self.words(tokens)).tanh())


class Scored(nn.Module):
    """A trainer: only `model` is compiled."""

    def __init__(self, loss):
        super().__init__()
        self.model, self.teacher, self.loss = Language(), Language().requires_grad_(False), loss
        self.temperature = nn.Parameter(torch.tensor(1.3))

    def forward(self, tokens):
        return self.loss(self.model(tokens), tokens, self)


def with_passes(scored, **options):
    for model in (scored.model, scored.teacher):
        lowtide.apply_passes(model, **OPTIONS | options)
    return scored


def tokens(rows=ROWS, length=LENGTH):
    return torch.randint(VOCAB, (rows, length))


def cross_entropy(logits, labels, *_):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1))


def shifted_and_weighted(logits, labels, _):
    shifted = logits.float()[:, :-1].contiguous()
    each = F.cross_entropy(shifted.view(-1, VOCAB), labels[:, 1:].reshape(-1), reduction="none")
    return (each * torch.linspace(0, 1, len(each))).mean()


def smoothed(logits, labels, _):
    log_probs, ignored = -F.log_softmax(logits, -1), labels[..., None] % 5 == 0
    chosen, spread = log_probs.gather(-1, labels[..., None]), log_probs.sum(-1, keepdim=True)
    chosen.masked_fill_(ignored, 0.0)
    spread.masked_fill_(ignored, 0.0)
    return 0.9 * chosen.sum() / (~ignored).sum() + 0.1 * spread.mean() / VOCAB


def with_metrics(logits, labels, _):
    loss = cross_entropy(logits, labels)
    with torch.no_grad():
        entropy = torch.special.entr(logits.softmax(-1)).sum(-1).mean().item()
        accuracy = (logits.argmax(-1) == labels).float().mean()
    return loss, torch.tensor(entropy), accuracy


def read_before_it_is_used(logits, labels, _):
    each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return (each / each.mean().item()).square().mean()


def in_place_through_a_view(logits, labels, _):
    before = logits.mean(-1)
    logits.div_(0.7)
    logits[..., :3] -= 2.0
    return cross_entropy(logits, labels) + before.mean()


def by_hand(logits, labels, _):
    log_probs = logits - logits.logsumexp(-1, keepdim=True)
    return -log_probs.gather(-1, labels[..., None]).mean()


def preference(logits, labels, _):
    chosen, rejected = logits.log_softmax(-1).gather(-1, labels[..., None]).mean((1, 2)).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def distilled(logits, labels, scored):
    with torch.no_grad():
        teacher = scored.teacher(labels).softmax(-1)
    return -(teacher * (logits / scored.temperature).log_softmax(-1)).sum(-1).mean()


def called_twice(logits, labels, scored):
    return cross_entropy(logits, labels) - 0.5 * cross_entropy(scored.model(labels.flip(0)), labels)


def row_by_row(logits, labels, _):
    return torch.stack([row.logsumexp(-1) for row in logits]).mean() - logits.gather(-1, labels[..., None]).mean()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


class Doubled(Reversed):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


def hooked(logits, labels, _):
    logits.register_hook(lambda gradient: gradient.clamp(-1e-6, 1e-6))
    return cross_entropy(logits, labels)


def hooked_afterwards(logits, labels, _):
    loss = cross_entropy(logits, labels)
    loss.item()
    logits.register_hook(lambda gradient: gradient.clamp(-1e-6, 1e-6))
    return loss + 1


def hooked_between(logits, labels, _):
    (total := logits.logsumexp(-1, keepdim=True)).register_hook(lambda gradient: 3 * gradient)
    return -(logits - total).gather(-1, labels[..., None]).mean()


def gradients_in_between(logits, labels, _):
    total = logits.logsumexp(-1, keepdim=True)
    loss = -(logits - total).gather(-1, labels[..., None]).mean()
    of_total = torch.autograd.grad(loss, total, retain_graph=True)
    return loss, of_total, torch.autograd.grad(loss, logits, retain_graph=True)


def a_leaf_of_its_own(logits, labels, _):
    leaf = logits.detach().requires_grad_()
    cross_entropy(leaf, labels).backward()
    return (logits * leaf.grad).sum()


def written_behind_autograds_back(logits, labels, _):
    logits.data.clamp_(-0.5, 0.5)
    return cross_entropy(logits, labels)


def operand_changed_later(logits, labels, scored):
    labels, scale = labels.clone(), torch.full((VOCAB,), 2.0)
    with torch.no_grad():
        scaled = logits * scale
        scale.zero_()
        scored.model.head.bias.data.add_(1)
    return cross_entropy(logits, labels), scaled.amax(-1)


LEAN = [cross_entropy, shifted_and_weighted, smoothed, with_metrics, read_before_it_is_used, by_hand, preference]
LEAN += [distilled, called_twice, operand_changed_later]
OTHERS = {
    "in_place": in_place_through_a_view,
    "rows": row_by_row,
    "rows that are read": lambda z, y, _: sum(
        row.square().mean() * (row.amax().item() > 0) for row in z.flatten(0, 1)[:6]
    ),
    "a function's view": lambda z, y, _: cross_entropy(Reversed.apply(z), y),
    "a function in place": lambda z, y, _: cross_entropy(Doubled.apply(z), y),
    "a function of a small result": lambda z, y, _: Reversed.apply(z.logsumexp(-1)).mean(),
    "hooked": hooked,
    "hooked afterwards": hooked_afterwards,
    "hooked between": hooked_between,
    "gradients in between": gradients_in_between,
    "a leaf": a_leaf_of_its_own,
    "through .data": written_behind_autograds_back,
    "dropout": lambda z, y, _: cross_entropy(F.dropout(z), y) + torch.rand(()),
    "a mask": lambda z, y, _: F.cross_entropy(z[y > 900], y[y > 900]),
    "checkpoint": lambda z, y, _: checkpoint(cross_entropy, z, y, use_reentrant=False),
    "vmap": lambda z, y, _: torch.vmap(F.cross_entropy)(z, y).mean(),
    "a product": lambda z, y, scored: (z.softmax(-1) @ scored.model.words.weight).square().mean(),
    "the last token": lambda z, y, _: F.cross_entropy((z * torch.linspace(1, 2, LENGTH)[:, None])[:, -1], y[:, -1]),
    "each sample": lambda z, y, _: sum(map(F.cross_entropy, (z[:, 1:] + z.detach()[:, :-1]).log_softmax(-1), y[:, 1:])),
    "each position": lambda z, y, _: z.transpose(0, 1)[3].T.logsumexp(0).sum() + z[2, 5, 7:9].square().sum(),
    "a wide loss": lambda z, y, _: z.sigmoid(),
    "both ways": lambda z, y, _: cross_entropy(z, y) + F.dropout(z).square().mean(),
    # Under the comparison's dispatch modes, Dynamo would mark the function as one to skip.
    "compiled": lambda z, y, _: torch.compile(
        cross_entropy, backend="aot_eager", fullgraph=True, disable=type(z) is torch.Tensor
    )(z, y),
}


def checked(loss, **options):
    scored, (batch,), _ = assert_prepared_same_as_eager(
        partial(with_passes, **options), Scored(loss), (tokens(),), {}, 0.37
    )
    return scored, batch


def step_of(scored, batch):
    def step():
        output = scored(batch)
        (output[0] if isinstance(output, tuple) else output).backward()
        scored.zero_grad()

    return step


@pytest.mark.parametrize("loss", LEAN)
def test_the_logits_never_exist(loss):
    assert working_bytes(step_of(*checked(loss, budget="min"))) < LOGITS_BYTES / 2


@pytest.mark.parametrize("name", OTHERS)
def test_whatever_is_done_to_them_is_right(name):
    checked(OTHERS[name])


@pytest.mark.slow
def test_with_generated_code():
    assert working_bytes(step_of(*checked(smoothed, executor="inductor", budget="min"))) < LOGITS_BYTES / 2


def test_each_call_keeps_its_autocast():
    class Mixed(Scored):
        def forward(self, tokens):
            with torch.autocast("cpu", torch.bfloat16):
                logits = self.model(tokens)
            return cross_entropy(logits.float(), tokens), logits.amax(-1)

    scored, (batch,), _ = assert_prepared_same_as_eager(with_passes, Mixed(None), (tokens(),), {}, 1.0)
    assert scored(batch)[1].dtype == torch.bfloat16


@pytest.mark.parametrize("context", [torch.no_grad, partial(torch.autocast, "cpu", torch.bfloat16)])
def test_a_head_inside_a_context(context):
    class Inside(Language):
        def forward(self, tokens):
            with context():
                return super().forward(tokens)

    eager, batch = Inside(), tokens()
    logits, expected = lowtide.apply_passes(copy.deepcopy(eager), **OPTIONS)(batch), eager(batch)
    assert isinstance(logits, LazyTensor)
    assert (logits.requires_grad, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (
        expected.requires_grad,
        True,
        False,
    )
    torch.testing.assert_close(logits, expected)


def test_small_results_share_one_backward_of_the_head():
    scored, batch = checked(smoothed)
    with recording() as recorded:
        scored(batch).backward()
    assert len(recorded.runs) == 4  # the model, the head for each of two results, and one backward for both


def test_small_results_are_plain_tensors():
    eager, batch = Language(), tokens()
    model = lowtide.apply_passes(copy.deepcopy(eager), **OPTIONS)

    def small_results(logits):
        return [cross_entropy(logits, batch), *logits.max(-1), logits[:, -1].softmax(-1), logits.new_ones(3)]

    results = small_results(logits := model(batch))
    assert {type(each) for each in results} == {torch.Tensor}
    torch.testing.assert_close(results, small_results(expected := eager(batch)))
    torch.testing.assert_close(
        torch.tensor([results[0], logits[1, 2, 3]]), torch.stack([results[0], expected[1, 2, 3]])
    )
    torch.testing.assert_close(torch.tensor(logits[0, 0, :5].tolist()), expected[0, 0, :5])
    assert memory_of(logits)


def test_a_second_backward_adds_the_same_gradients():
    scored, batch = checked(smoothed)
    scored.zero_grad()
    (loss := scored(batch)).backward(retain_graph=True)
    once = scored.model.head.weight.grad.clone()
    loss.backward()
    torch.testing.assert_close(scored.model.head.weight.grad, 2 * once)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_they_are_the_old_logits_after_an_update():
    eager, batch = Language(), tokens()
    model = lowtide.apply_passes(copy.deepcopy(eager), **OPTIONS)
    cross_entropy(logits := model(batch), batch).backward()
    torch.optim.AdamW(model.parameters(), 1.0, fused=True).step()
    torch.testing.assert_close(logits.amax(-1), eager(batch).amax(-1))
    torch.testing.assert_close(logits, eager(batch))


def test_errors_are_eagers():
    model, batch = lowtide.apply_passes(Language(), **OPTIONS), tokens()
    with pytest.raises(ValueError, match="batch_size"):
        cross_entropy(model(batch), batch[1:])
    with pytest.raises(IndexError, match="out of bounds"):
        cross_entropy(model(batch), batch + VOCAB)
    with pytest.raises(IndexError, match="out of bounds"):
        model(batch)[..., torch.arange(VOCAB + 1)]
    with pytest.raises(RuntimeError, match="out of bounds"):
        model(batch).scatter_(-1, batch[..., None] + VOCAB, 0.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(batch).logsumexp(-1).add_(1).sum().backward()
    loss = cross_entropy(model(batch), batch)
    with torch.no_grad():
        model.head.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    log_probs = model(batch).log_softmax(-1)
    loss = log_probs.mean()
    log_probs.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_changing_sizes_and_numbers_settle_in_two_compilations():
    scored = with_passes(
        copy.deepcopy(eager := Scored(lambda z, y, _: shifted_and_weighted(z / (1 + len(y[0]) / 99), y, _)))
    )
    programs._compiled.cache_clear()
    for step, length in enumerate((260, 210, 197, 201, 215)):
        batch = tokens(length=length)
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            (loss := scored(batch)).backward()
        torch.testing.assert_close(loss, eager(batch))
    assert programs._compiled.cache_info().currsize == 2  # the loss, and its gradient


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_that_lists_its_losses_keeps_one_record(context):
    model, batch = lowtide.apply_passes(copy.deepcopy(eager := Language()), **OPTIONS), tokens()

    def evaluate(batches):
        with context():
            return torch.stack([cross_entropy(model(batch), batch) for _ in range(batches)])

    torch.testing.assert_close(evaluate(2), cross_entropy(eager(batch), batch).expand(2))
    assert working_bytes(lambda: evaluate(12)) < 1.2 * working_bytes(lambda: evaluate(2)) < LOGITS_BYTES


def with_a_large_weight(prepare):
    """The head's weight has four fifths of the logits' bytes."""
    torch.manual_seed(0)
    return prepare(nn.Sequential(nn.Embedding(VOCAB, 256), nn.Linear(256, VOCAB))), tokens(length=80)


def compiled(model, **options):
    return lowtide.apply_passes(model, **OPTIONS | options)


USES = {
    "a mask": lambda model, y: F.cross_entropy(model(y)[y > 1500], y[y > 1500]),
    "dropout": lambda model, y: cross_entropy(F.dropout(model(y), 0.1), y),
    "each sample": lambda model, y: sum(map(F.cross_entropy, model(y), y)),
    "last tokens of many calls": lambda model, y: sum(F.cross_entropy(model(y)[:, -1], y[:, -1]) for _ in range(8)),
    "soft labels": lambda model, y: F.cross_entropy(model(y).flatten(0, 1), F.one_hot(y.flatten(), VOCAB) * 0.9),
    "a product": lambda model, y: (model(y).softmax(-1) @ model[0].weight).square().mean(),
    "read whole": lambda model, y: torch.no_grad()(model)(y).numpy(),
}


@pytest.mark.parametrize("name", USES)
def test_a_record_takes_no_more_than_eagers_tensor(name):
    def peak(prepare):
        model, batch = with_a_large_weight(prepare)

        def step():
            if isinstance(loss := USES[name](model, batch), torch.Tensor):
                loss.backward()
            model.zero_grad()

        return working_bytes(step)

    assert peak(compiled) <= 1.02 * peak(lambda model: model)


@pytest.mark.parametrize(
    "keep",
    [lambda z: z[:, -1].softmax(-1), lambda z: z[0].softmax(-1).detach(), lambda z: z.detach()],
    ids=["the last token", "one sample", "all"],
)
def test_what_is_kept_from_each_step_holds_no_more_than_in_eager(keep):
    def growth(prepare):
        model, batch = with_a_large_weight(prepare)

        def steps(count):
            kept = []
            for _ in range(count):
                kept.append(keep(model(batch)).detach())
                model[1].weight.data.add_(1e-3)

        return working_bytes(partial(steps, 7)) - working_bytes(partial(steps, 2))

    assert growth(compiled) <= growth(lambda model: model) + 1024


def test_records_share_a_copy_of_the_weight_until_it_changes():
    eager, batch = with_a_large_weight(lambda model: model)
    model, kept = compiled(copy.deepcopy(eager)), []
    with torch.no_grad():
        assert working_bytes(lambda: [model(batch) for _ in range(8)]) < 2.5 * eager[1].weight.nbytes
        for _ in range(2):
            kept.append((model(batch), eager(batch)))
            for each in (model, eager):
                each[1].weight.detach().numpy()[:5] += 1
    torch.testing.assert_close(*zip(*kept, strict=True))


def test_a_few_rows_do_not_run_the_whole_head():
    model, batch = compiled(Language()), tokens()
    logits = model(batch)
    with recording() as recorded:
        scaled = logits[:, :-1] / 0.7
        assert working_bytes(lambda: scaled[:, -1].softmax(-1).amax().backward(retain_graph=True)) < LOGITS_BYTES / 8
        for row in range(20):
            logits[0, row].logsumexp(-1)
    assert memory_of(logits)
    assert not recorded.runs


@pytest.mark.parametrize("dims", [1, 2])
@pytest.mark.parametrize("breaks", [False, True])
def test_a_norm_after_a_widening_layer_moves_its_statistics(dims, breaks):
    class Stem(nn.Module):
        def __init__(self):
            super().__init__()
            self.widen = nn.Linear(3, 32) if dims == 1 else nn.Conv2d(3, 32, 1)
            self.norm = (nn.BatchNorm1d if dims == 1 else nn.BatchNorm2d)(32)

        def forward(self, x):
            wide = self.widen(x)
            if breaks:
                torch._dynamo.graph_break()
            return self.norm(wide).relu()

    assert_same_as_eager(Stem(), torch.randn((16384, 3) if dims == 1 else (16, 3, 32, 32)) + 1, executor="aten")


def test_only_a_matmul_is_a_head():
    images = torch.randn(4, 3, 16, 16).to(memory_format=torch.channels_last)
    eager = nn.Conv2d(3, 512, 1).to(memory_format=torch.channels_last)
    scores = compiled(copy.deepcopy(eager))(images)
    assert (type(scores), scores.stride()) == (torch.Tensor, eager(images).stride())


def test_a_budget_says_that_it_does_not_count_logits_that_are_computed_whole(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    model, batch = compiled(Language(), budget=LOGITS_BYTES // 2), tokens()
    with pytest.warns(
        lowtide.LowtideWarning, match=r"whole for _unique2 \(.*test_outside.py:\d+\). The budget does not"
    ):
        model(batch).unique()


def test_a_record_is_freed_without_the_collector():
    scored, batch = checked(smoothed)
    gc.disable()
    try:
        logits = scored.model(batch)
        head = memory_of(logits).base.call
        call, loss = weakref.ref(head), smoothed(logits, batch, None)
        del logits, head
        loss.backward()
        assert call() is None
    finally:
        gc.enable()


def test_it_bridges_a_graph_break():
    class Broken(Language):
        def forward(self, tokens):
            logits = super().forward(tokens)
            torch._dynamo.graph_break()
            return cross_entropy(logits, tokens)

    prepare = partial(lowtide.apply_passes, **OPTIONS, budget="min")
    model, (batch,), _ = assert_prepared_same_as_eager(prepare, Broken(), (tokens(),), {}, 1.0)
    assert working_bytes(step_of(model, batch)) < LOGITS_BYTES / 2


def test_a_compiled_caller_sees_plain_ops():
    report = lowtide.explain(lowtide.apply_passes(with_passes(Scored(cross_entropy)), **OPTIONS), tokens())
    assert len(report.plans) == 1
    assert "shard" in fired(report)


def test_the_report_names_the_users_lines():
    report = lowtide.explain(with_passes(Scored(with_metrics), budget="min"), tokens())
    assert {"record_output", "shard"} <= fired(report)
    assert all("test_outside.py" in loop.source for loop in report.loops)
    for loss, reader in ((hooked, "a hook"), (OTHERS["a product"], "mm")):
        refusals = lowtide.explain(with_passes(Scored(loss)), tokens()).refusals
        (refusal,) = [each for each in refusals if each.rule == "record_output"]
        assert reader in refusal.reason
        assert "test_outside.py" in refusal.source


def test_a_record_that_keeps_changing_stops_compiling():
    model, batch = lowtide.apply_passes(Language(), **OPTIONS), tokens()
    programs._compiled.cache_clear()
    with changed_policy(most_structures=2), recording() as recorded:
        for count in range(1, 5):
            logits = model(batch)
            sum([logits] * count).amax()
    assert programs._compiled.cache_info().currsize == 2
    assert any("keeps changing" in refusal.reason for refusal in recorded.refusals)


def test_it_can_be_turned_off():
    assert type(lowtide.apply_passes(Language(), **OPTIONS, disable=["record_output"])(tokens())) is torch.Tensor
