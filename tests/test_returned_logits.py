"""Logits that come back beside the loss: free while unread, and eager's whenever they are read."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.measure.meter import working_bytes
from tests.helpers import assert_same_as_eager, fired

TOKENS, WIDTH, VOCAB = 300, 8, 1000
LOGITS_BYTES = 4 * TOKENS * VOCAB


class Model(nn.Module):
    def __init__(self, returned=lambda logits: logits):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2), nn.BatchNorm1d(3), nn.Tanh())
        self.head, self.returned = nn.Linear(WIDTH, VOCAB), returned

    def forward(self, x, labels):
        logits = self.head(self.body(x))
        return F.cross_entropy(logits.flatten(0, 1), labels), self.returned(logits)


@pytest.fixture
def data():
    return torch.randn(TOKENS // 3, 3, WIDTH), torch.randint(VOCAB, (TOKENS,))


def both(model, data, use):
    """What `use(model, loss, logits)` gives eagerly and through lowtide, with the gradients that it leaves."""
    results = []
    for each in (copy.deepcopy(model), lowtide.apply_passes(model, executor="aten", shard_size=32, strict=True)):
        torch.manual_seed(1)
        results.append((use(each, *each(*data)), [p.grad for p in each.parameters()], list(each.buffers())))
    torch.testing.assert_close(results[1], results[0])


@pytest.mark.parametrize(
    "returned",
    [lambda z: z, lambda z: z.detach(), lambda z: z.double(), lambda z: z.view(-1, VOCAB)[1:], lambda z: (z, z[:, 0])],
    ids=["itself", "detached", "cast", "viewed", "twice"],
)
def test_unread_logits_take_no_memory(data, returned):
    model = Model(returned)
    assert {"defer_output", "shard"} <= fired(assert_same_as_eager(model, *data, executor="aten", shard_size=16))
    lowtide.apply_passes(model, executor="aten", shard_size=16)(*data)

    def step():
        loss, logits = model(*data)
        kept = (logits[0] if isinstance(logits, tuple) else logits).detach().to(torch.float16).reshape(-1, VOCAB)[:5].T
        loss.backward()
        return kept

    assert working_bytes(step) < LOGITS_BYTES / 3


@pytest.mark.parametrize("fused", [False, True])
def test_logits_read_after_an_update_are_the_old_ones(data, fused):
    def use(model, loss, logits):
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=1.0, fused=fused).step()
        model.head.weight.data.zero_()
        return logits + 0

    both(Model(), data, use)


def test_logits_read_after_their_input_changed():
    model = Model()
    model.body = nn.Identity()
    x, labels = torch.randn(100, 3, WIDTH), torch.randint(VOCAB, (TOKENS,))
    expected = model(x, labels)[1]
    shared = x.numpy()
    _, logits = lowtide.apply_passes(model, executor="aten", shard_size=32)(x, labels)
    shared[:] = 0
    assert not x.any()
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("with_first", [False, True])
def test_logits_in_a_second_loss(data, with_first):
    def use(model, loss, logits):
        for _ in range(2):  # the second step is planned for it
            (logits.square().mean() + (loss if with_first else 0)).backward()
            loss, logits = model(*data)
        return loss

    both(Model(), data, use)


def test_two_backwards_one_from_each_output(data):
    def use(model, loss, logits):
        loss.backward(retain_graph=True)
        logits[0].sum().backward()

    both(Model(), data, use)


def edit_in_place(model, loss, logits):
    with torch.no_grad():
        row, before = logits[0], logits.double()
        logits.mul_(2)
        row[1] = 5
        logits.transpose_(0, 1)
    return logits.detach(), row.detach(), before


def saved_and_loaded(model, loss, logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(logits.detach()))


READS = {
    "argmax": lambda model, loss, z: z.argmax(-1),
    "python": lambda model, loss, z: (z[0, 0, :3].tolist(), z[1, 1, 1].item(), len(f"{z[0, 0, 0]:.2f}"), len(z)),
    "numpy": lambda model, loss, z: torch.from_numpy(z.detach().cpu().numpy()),
    "printed": lambda model, loss, z: repr(z.detach()).startswith("tensor([[["),
    "split": lambda model, loss, z: torch.cat([part * 2 for part in z.chunk(3, -1)] + [z], -1),
    "copied": lambda model, loss, z: (copy.deepcopy(z.detach()), z.clone(), z.data, torch.from_dlpack(z.detach())),
    "saved": saved_and_loaded,
    "in_place": edit_in_place,
    "in_place_with_gradient": lambda model, loss, z: z.div_(3).sum().backward(),
    "compiled": lambda model, loss, z: torch.compile(lambda t: t.relu().sum(), backend="aot_eager")(z).backward(),
    "inference_mode": lambda model, loss, z: torch.inference_mode()(lambda: z[1:].sum())(),
}


@pytest.mark.parametrize("read", READS)
def test_every_way_of_reading(data, read):
    both(Model(), data, READS[read])


def test_reading_after_a_graph_break(data):
    class Breaking(Model):
        def forward(self, x, labels):
            logits = self.head(x)
            loss = F.cross_entropy(logits.flatten(0, 1), labels)
            if loss > 0:
                loss = loss + logits.square().mean()
            return loss

    assert_same_as_eager(Breaking(), *data, executor="aten", shard_size=32)


def test_logits_alone_are_computed_at_once_unless_they_are_recorded(data):
    model = lowtide.apply_passes(nn.Linear(WIDTH, VOCAB), executor="aten", disable=["record_output"])
    assert type(model(data[0])) is torch.Tensor


def test_evaluation_does_not_keep_them_either():
    class Scored(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(16, 2000)

        def forward(self, x, target):
            logits = self.head(x.tanh())
            return F.cross_entropy(logits, target), logits

    model, batch = Scored(), (torch.randn(2000, 16), torch.randint(2000, (2000,)))
    with torch.no_grad():
        expected = model(*batch)
        lowtide.apply_passes(model, executor="aten", strict=True)
        torch.testing.assert_close([each + 0 for each in model(*batch)], list(expected))
        assert working_bytes(lambda: model(*batch)) < expected[1].nbytes / 2
