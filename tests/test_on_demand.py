"""An output computed on demand is a tensor to all who meet it, costs no more than one, and leaves others' alone."""

import copy
import gc
import io
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.lazy.recorder import memory_of
from lowtide.measure.meter import working_bytes
from tests.helpers import fired

TOKENS, WIDTH, VOCAB = 256, 16, 2000
LOGITS_BYTES = 4 * TOKENS * VOCAB


class Head(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.linear = nn.Linear(width, VOCAB, bias=False)

    def forward(self, hidden, target):
        logits = self.linear(hidden)
        return F.cross_entropy(logits, target), logits


def batch(tokens=TOKENS, width=WIDTH):
    return torch.randn(tokens, width), torch.randint(VOCAB, (tokens,))


def eager_and_compiled(width=WIDTH, **options):
    eager = Head(width)
    return eager, lowtide.apply_passes(copy.deepcopy(eager), **{"executor": "aten", "strict": True, **options})


def is_unread(tensor):
    return memory_of(tensor) is not None


def assert_each_is_as_eager(uses):
    """Each use gets logits that nobody has read."""
    (eager, model), data = eager_and_compiled(), batch()
    for name, use in uses.items():
        if eager.linear.weight.grad is not None:  # logits that have had a gradient are no longer deferred
            lowtide.apply_passes(model, executor="aten", strict=True)
        results = []
        for each in (eager, model):
            each.zero_grad()
            logits = each(*data)[1]
            assert each is eager or is_unread(logits)
            results.append((use(logits), logits + 0, each.linear.weight.grad))
        torch.testing.assert_close(results[1], results[0], msg=lambda message, name=name: f"{name}: {message}")


def given_as_data(source):
    def use(logits):
        holder = torch.zeros(3)
        holder.data = source(logits)
        holder.mul_(2)
        return holder, type(holder) is torch.Tensor

    return use


def data_replaced(logits):
    row, other = logits[0], torch.ones(2, 3)
    logits.data = other
    other.add_(1)
    return row + 0, logits.shape


def set_to_another(logits):
    with torch.no_grad():
        row = logits[0]
        logits.set_(torch.ones(5))
        return row + 0


def written_through_the_storage(logits):
    row, before = logits.detach()[1], logits.detach().clone()
    logits.untyped_storage().fill_(0)
    return row + 0, before + 0


def resized(logits):
    detached = logits.detach().clone()
    detached.resize_(TOKENS + 1, VOCAB)[-1] = 1
    return detached + 0, torch.add(torch.ones(2), 1, out=detached.resize_(0)) + 0, detached.shape


def trained_as_a_parameter(logits):
    parameter = nn.Parameter(logits.detach())
    parameter.square().sum().backward()
    torch.optim.SGD([parameter], 0.1, foreach=True).step()
    return parameter + 0


class Tagged(torch.Tensor):
    pass


def test_its_memory_can_be_reached_without_an_op():
    assert_each_is_as_eager(
        {
            "x.data = z": given_as_data(lambda z: z),
            "x.data = z.data": given_as_data(lambda z: z.data),
            "x.data = a view": given_as_data(lambda z: z.detach()[3:].T),
            "x.data = a cast": given_as_data(lambda z: z.double()),
            "x.data = z in inference": torch.inference_mode()(given_as_data(lambda z: z.clone())),
            "z.data = x": data_replaced,
            "z.data.mul_": lambda z: z.data.mul_(3) + 0,
            "x.set_(z)": lambda z: torch.empty(0).set_(z.detach()).add_(1),
            "x.set_(storage)": lambda z: torch.empty(0).set_(z.untyped_storage(), 5, (7,), (2,)).add_(1),
            "z.set_(x)": set_to_another,
            "storage": written_through_the_storage,
            "addresses": lambda z: (z[2].data_ptr() - z.untyped_storage().data_ptr(), z.untyped_storage().nbytes()),
            "is_set_to": lambda z: z.is_set_to(z.detach()),
            "beyond a view": lambda z: z[0].as_strided((3, 3), (VOCAB, 1)) + 0,
            "as other types": lambda z: (z.detach().view(torch.int32).view(torch.float32) + 0, z.half() + 0),
            "as complex": lambda z: torch.view_as_complex(z.view(TOKENS, -1, 2)).conj().imag + 0,
            "resized": resized,
            "shared": lambda z: (z.share_memory_() is z, z.is_shared(), z[0].is_shared()),
            "apply_": lambda z: z.detach()[0, :4].apply_(abs) + 0,
            "parameter": trained_as_a_parameter,
            "subclass": lambda z: z.as_subclass(Tagged).sum().backward(),
            "constructors": lambda z: (torch.asarray(z.detach(), copy=True) + 0, torch.Tensor(z) + 0),
            "under autocast": torch.autocast("cpu", torch.bfloat16)(lambda z: z + 0),
            "vmap": lambda z: torch.vmap(torch.logsumexp, (0, None))(z, 0),
        }
    )


def through_a_file(tensors):
    torch.save(tensors, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def sent_as_to_a_process(logits):
    received = pickle.loads(ForkingPickler.dumps(logits.detach()))
    return received.add_(1), type(received) is torch.Tensor


def test_it_can_be_serialised():
    safetensors = pytest.importorskip("safetensors.torch")

    def share_memory(first, second):
        return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()

    assert_each_is_as_eager(
        {
            "torch.save": lambda z: through_a_file({"all": z, "row": z[1]}),
            "views stay views": lambda z: share_memory(*through_a_file([z, z[1]])),
            "pickle": lambda z: pickle.loads(pickle.dumps(z[:2])),
            "safetensors": lambda z: safetensors.load(safetensors.save({"logits": z.detach()})),
            "deepcopy": lambda z: copy.deepcopy([z.detach()[row] for row in range(20)]),
            "copy": lambda z: copy.copy(z.detach()).add_(1),
            "DLPack": lambda z: torch.from_dlpack(z.detach()[1:]).add_(1),
            "a capsule": lambda z: torch.from_dlpack(torch.utils.dlpack.to_dlpack(z.detach()[:, 0])).add_(1),
            "NumPy": lambda z: torch.from_numpy(z.detach().numpy()).add_(1),
            "NumPy's protocols": lambda z: (np.array(z.detach()[0]), np.from_dlpack(z.detach()).copy()),
            "forced": lambda z: z.numpy(force=True).copy(),
            "multiprocessing": sent_as_to_a_process,
        }
    )


def test_code_that_takes_the_address_behind_its_back_gets_an_error():
    logits = eager_and_compiled()[1](*batch())[1].detach()
    with pytest.raises(RuntimeError, match="data pointer"):
        torch._C._to_dlpack(logits)
    logits.data_ptr()
    torch.testing.assert_close(torch.from_dlpack(torch._C._to_dlpack(logits)), logits + 0)


def test_it_can_be_given_to_collectives(monkeypatch):
    def gathered(logits):
        dist.all_gather(parts := [torch.empty(logits.shape)], logits.detach())
        return parts

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_each_is_as_eager(
            {
                "all_gather": gathered,
                "all_reduce": lambda z: dist.all_reduce(z.detach()),
                "broadcast": lambda z: dist.broadcast(z.detach(), 0),
                "written": lambda z: dist.all_gather([z.detach()], torch.ones(z.shape)),
            }
        )
    finally:
        dist.destroy_process_group()


def penalty(logits):
    return logits.logsumexp(-1).square().mean()


def test_it_is_an_ordinary_input_to_compiled_code():
    stock = torch.compile(penalty, backend="aot_eager", fullgraph=True)
    ours = lowtide.apply_passes(penalty, executor="aten", strict=True)
    halved = torch.compile(lambda z: z.div_(2).sum(), backend="aot_eager", fullgraph=True)
    twice = torch.compile(lambda a, b: (a["logits"] * b).mean(), backend="aot_eager", fullgraph=True)
    uses = {
        "torch.compile": lambda z: stock(z).backward(),
        "a view": lambda z: stock(z[1:].detach()),
        "lowtide": lambda z: ours(z).backward(),
        "written": lambda z: (halved(z), penalty(z).backward()),
        "twice": lambda z: twice({"logits": z}, z).backward(),
    }
    assert_each_is_as_eager(uses)
    logits = eager_and_compiled()[1](*batch())[1]
    with torch.compiler.set_stance("fail_on_recompile"):
        stock(logits)
    assert lowtide.explain(ours, logits).plans
    model = eager_and_compiled()[1]
    for tokens in (300, 400):
        logits = model(*batch(tokens))[1]
        assert is_unread(logits)
        torch.testing.assert_close([stock(logits), ours(logits)], [penalty(logits)] * 2)


def test_it_stays_unread_across_a_graph_break():
    head = Head()

    @lowtide.apply_passes(executor="aten")
    def run(*data):
        loss, logits = head(*data)
        if loss > 100:
            loss = loss / 2
        return loss * 2, logits.float() if isinstance(logits, torch.Tensor) else logits

    assert is_unread(logits := run(*batch())[1])
    assert is_unread(torch.compile(lambda x, z: (x + 1, z), backend="eager")(torch.ones(2), logits)[1])


def test_threads_that_read_it_at_once_share_one_memory():
    logits, addresses = eager_and_compiled()[1](*batch())[1], []
    threads = [threading.Thread(target=lambda z=z: addresses.append(z.data_ptr())) for z in (logits[:], logits[:1])]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert addresses == [logits.data_ptr()] * 2


def test_the_users_storages_stay_as_they_were():
    (eager, model), (hidden, target) = eager_and_compiled(), batch()
    expected, tensors = eager(hidden, target)[1], (model.linear.weight, hidden)
    addresses = [tensor.data_ptr() for tensor in tensors]
    loss, logits = model(hidden, target)
    assert not any(torch._C._is_cow_tensor(tensor) or vars(tensor.untyped_storage()) for tensor in tensors)
    loss.backward()
    torch.optim.SGD(model.parameters(), 1.0, fused=True).step()
    hidden.zero_()
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    hidden.resize_(2 * TOKENS, WIDTH).zero_()
    model.linear.weight.untyped_storage().resize_(0)  # as FSDP does
    assert is_unread(logits)
    torch.testing.assert_close(logits, expected)


def training(model, data, keep=lambda logits: None, steps=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run():
        kept = []
        for _ in range(steps):
            loss, logits = model(*data)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            kept.append(keep(logits.detach()))

    run()
    return run


def cast_and_then_read(logits):
    half = logits.half()
    logits.sum()
    return half


@pytest.mark.parametrize(
    "keep",
    [lambda z: z[0, :5].clone(), lambda z: z[:, 0].double(), lambda z: z[0], cast_and_then_read],
    ids=["small clone", "small cast", "view", "large cast"],
)
def test_what_is_kept_of_it_costs_no_more_than_of_a_plain_tensor(keep):
    data = batch(width=64)
    plain, deferring = (eager_and_compiled(64, disable=names)[1] for names in (["defer_output"], []))
    assert is_unread(deferring(*data)[1])

    def growth(model):
        few, many = (working_bytes(training(model, data, keep, steps), settle=False) for steps in (2, 8))
        return many - few

    assert growth(deferring) <= growth(plain) + 1024


def test_a_metric_does_not_compute_it():
    (eager, model), data = eager_and_compiled(budget="min"), batch(1024)

    def metrics(logits):
        return logits.argmax(-1), logits.detach().log_softmax(-1).amax(), logits[-1].softmax(-1)

    torch.testing.assert_close(metrics(model(*data)[1]), metrics(eager(*data)[1]))
    assert working_bytes(lambda: metrics(model(*data)[1])) < 4 * LOGITS_BYTES / 2


def test_a_cast_under_inference_mode_keeps_its_values():
    (eager, model), data = eager_and_compiled(), batch()
    with torch.inference_mode():
        expected, kept = (each(*data)[1].double().reshape(-1).contiguous() for each in (eager, model))
    assert is_unread(kept)
    model.linear.weight.data.mul_(2)
    torch.testing.assert_close(kept, expected, rtol=1e-5, atol=1e-6)


def test_logits_that_are_smaller_than_their_weight_are_computed_at_once():
    (eager, model), data = eager_and_compiled(512), batch(200, 512)
    assert working_bytes(training(model, data)) <= 1.02 * working_bytes(training(eager, data))
    assert type(model(*data)[1]) is torch.Tensor
    assert any("would hold a copy of float32[2000, 512]" in x.reason for x in lowtide.explain(model, *data).refusals)


@pytest.mark.parametrize("options", [{}, {"arena": True}, {"executor": "inductor"}], ids=str)
def test_the_prediction_and_the_budget_count_the_copy_of_the_weight(options):
    eager, data = Head(64), batch(512, 64)
    head = copy.deepcopy(eager)
    optimizer = torch.optim.SGD(head.parameters(), 0.1)

    def step(*data):
        loss, logits = head(*data)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss, logits

    budget = 5 << 19
    step = lowtide.apply_passes(step, **{"executor": "aten", "budget": budget, "strict": True, **options})
    first, report = step(*data)[1], lowtide.explain(step, *data)
    assert "defer_output" in fired(report)
    peak = report.held + working_bytes(lambda: step(*data))
    assert peak <= min(budget, 1.02 * report.peak_after)
    torch.testing.assert_close(first, eager(*data)[1])


def test_under_autocast_it_holds_the_narrow_weight():
    (eager, model), data = eager_and_compiled(), batch(2 * TOKENS)
    with torch.autocast("cpu", torch.bfloat16):
        expected, logits = eager(*data)[1], model(*data)[1]
    assert memory_of(logits).copied == (model.linear.weight.nbytes + data[0].nbytes) // 2
    torch.testing.assert_close(logits, expected)


def test_it_is_freed_without_the_collector():
    model, data = eager_and_compiled()[1], batch()
    run = training(model, data, lambda z: z.double()[0].sum(), steps=6)
    gc.disable()
    try:
        assert working_bytes(run) < 4 * LOGITS_BYTES
    finally:
        gc.enable()


def test_a_gradient_for_it_does_not_break_a_budget_in_silence():
    model = eager_and_compiled(budget=LOGITS_BYTES)[1]
    loss, logits = model(*batch())
    with pytest.raises(lowtide.BudgetError, match="an output beside the loss got a gradient"):
        (loss + penalty(logits)).backward()
    assert model.linear.weight.grad is None
