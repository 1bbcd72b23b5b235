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
from lowtide.capture.outside import programs
from lowtide.capture.outside.tensor import RecordedTensor
from lowtide.measure.meter import working_bytes
from lowtide.policy import changed_policy
from lowtide.runtime.recording import recording
from tests.helpers import assert_prepared_same_as_eager, fired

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
    assert isinstance(logits, RecordedTensor)
    assert (logits.requires_grad, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (
        expected.requires_grad,
        True,
        False,
    )
    torch.testing.assert_close(logits, expected)


def test_small_results_share_one_run_of_the_head():
    scored, batch = checked(smoothed)
    with recording() as recorded:
        (loss := scored(batch)).backward()
        loss.item()
    assert len(recorded.runs) == 2  # the model, and the head with its loss and backward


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
        cross_entropy(model(batch), batch + VOCAB).item()
    with pytest.raises(IndexError, match="out of bounds"):
        cross_entropy(model(batch), batch + VOCAB).backward()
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
    assert programs._compiled.cache_info().currsize == 1


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_that_lists_its_losses_keeps_one_record(context):
    model, batch = lowtide.apply_passes(copy.deepcopy(eager := Language()), **OPTIONS), tokens()

    def evaluate(batches):
        with context():
            return torch.stack([cross_entropy(model(batch), batch) for _ in range(batches)])

    torch.testing.assert_close(evaluate(2), cross_entropy(eager(batch), batch).expand(2))
    assert working_bytes(lambda: evaluate(12)) < 1.2 * working_bytes(lambda: evaluate(2)) < LOGITS_BYTES


def test_a_record_is_freed_without_the_collector():
    scored, batch = checked(smoothed)
    gc.disable()
    try:
        logits = scored.model(batch)
        head = next(iter(logits._waiting[0].refs.values())).call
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
    (refusal,) = [
        each for each in lowtide.explain(with_passes(Scored(hooked)), tokens()).refusals if each.rule == "record_output"
    ]
    assert "a hook" in refusal.reason
    assert "test_outside.py" in refusal.source


def test_a_record_that_keeps_changing_stops_compiling():
    model, batch = lowtide.apply_passes(Language(), **OPTIONS), tokens()
    programs._compiled.cache_clear()
    with changed_policy(most_structures=2), recording() as recorded:
        for count in range(1, 5):
            logits = model(batch)
            sum(logits[row].amax() for row in range(count)).item()
    assert programs._compiled.cache_info().currsize == 2
    assert any("keeps changing" in refusal.reason for refusal in recorded.refusals)


def test_it_can_be_turned_off():
    assert type(lowtide.apply_passes(Language(), **OPTIONS, disable=["record_output"])(tokens())) is torch.Tensor
