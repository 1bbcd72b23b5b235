"""Offloading from a GPU, under the race checker."""

import gc
from functools import partial

import pytest
import torch
from torch import nn

import lowtide
from golden.optimizers import Lion
from lowtide.execute import host
from lowtide.graph.transfers import START_IN, START_OUT, starts_in, waits_for
from lowtide.hosting import link
from lowtide.hosting.tensor import Hosted, on_host
from lowtide.passes.host.moves import is_work
from tests.gpu.observe import syncs_in

pytestmark = [pytest.mark.brief, pytest.mark.races]

BOTH = ["optimizer", "activations"]
AS_WRITTEN = {"executor": "aten", "strict": True, "disable": ["parts", "shard", "stream", "recompute"]}


def layers(depth, width=8192):
    """At this width a matmul takes longer than the transfer of its result."""
    pairs = ((nn.Linear(width, width, bias=False, device="cuda"), nn.GELU()) for _ in range(depth))
    return nn.Sequential(*(module for pair in pairs for module in pair)), torch.empty(1024, width, device="cuda")


def whole_step(depth, make_optimizer=torch.optim.Adam, afterwards=lambda state: None, width=8192, **options):
    """The step, after the call that creates the state, and the state."""
    model, x = layers(depth, width)
    optimizer = make_optimizer(model.parameters())

    @lowtide.apply_passes(**AS_WRITTEN | options)
    def step():
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return afterwards(optimizer.state[model[0].weight])

    step()
    return step, optimizer.state


def read_on_the_host(state):
    """Without the wait that a user's read would begin with."""
    hosted = [tensor for each in state.values() for tensor in each.values() if isinstance(tensor, Hosted)]
    return [tensor._cell.home.view(-1)[-1].clone() for tensor in hosted]


def transfers_in(graph):
    """Each start, and the ops up to its wait."""
    waits = waits_for(graph, graph.ops)
    pairs = zip(starts_in(graph), waits, strict=True)
    return [(start, graph.ops[graph.position[start] + 1 : graph.position[wait]]) for start, wait in pairs]


@pytest.mark.parametrize(("depth", "executor"), [(6, "aten"), (3, "inductor")], ids=["folded", "generated"])
def test_state_and_activations_together(depth, executor, races):
    step, state = whole_step(depth, partial(torch.optim.SGD, momentum=0.9), offload=BOTH, executor=executor)
    step()
    assert syncs_in(step) == 1
    read_on_the_host(state)
    assert len(races.streams) == 3  # the work's, and one for each direction
    details = " ".join(each.detail for each in lowtide.explain(step).rewrites)
    assert "or state" in details
    assert "of activations" in details


def test_the_checker_would_see_a_lost_wait(races, monkeypatch):
    monkeypatch.setattr(link.Copy, "wait", lambda copy, on_host: copy._target)
    monkeypatch.setattr(link.Copy, "__del__", lambda copy: None)
    step, _ = whole_step(1, offload="optimizer")
    step()
    assert races.found
    races.found.clear()


def test_state_that_each_step_replaces():
    step, state = whole_step(2, Lion, offload="optimizer")
    step(), step()
    assert len(read_on_the_host(state)) == 2


@pytest.mark.parametrize(
    "afterwards",
    [lambda state: state["exp_avg"][0].sum(), lambda state: state["exp_avg"].zero_()],
    ids=["read", "reset"],
)
def test_a_step_that_uses_its_state_afterwards(afterwards):
    step, _ = whole_step(1, afterwards=afterwards, width=256, offload="optimizer")
    assert step().is_cuda


def test_an_update_holds_at_most_its_neighbours_state():
    """The link is far slower than an update, so nothing else would keep every fetch from starting at once."""
    weights = [nn.Parameter(torch.empty(2048, 2048, device="cuda")) for _ in range(8)]
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    optimizer = lowtide.apply_passes(torch.optim.Adam(weights), offload="optimizer", executor="aten", strict=True)
    optimizer.step()
    plan = lowtide.explain(optimizer).plans[0]
    assert plan.estimate.working < 8 * weights[0].nbytes  # the moments of three updates, and a temporary
    overlapping = [start for start, during in transfers_in(plan.graph) if any(op.name == "lerp_" for op in during)]
    assert len(overlapping) >= 2 * 2 * (len(weights) - 1)


def test_activations_move_beside_the_work_and_the_host_never_waits():
    model, x = layers(6)
    compiled = lowtide.apply_passes(model, offload="activations", **AS_WRITTEN)
    compiled(x).sum().backward()
    assert syncs_in(lambda: compiled(x).sum().backward()) == 0
    transfers = transfers_in(lowtide.explain(compiled, x).plans[0].graph)
    for direction in (START_OUT, START_IN):
        assert sum(start.target is direction and any(map(is_work, during)) for start, during in transfers) >= 5


@pytest.mark.parametrize(
    "hooks",
    [
        partial(torch.autograd.graph.save_on_cpu, pin_memory=True),
        partial(torch.autograd.graph.saved_tensors_hooks, torch.clone, torch.clone),
    ],
    ids=["save_on_cpu", "own"],
)
def test_hooks_on_saved_tensors_read_finished_copies(hooks):
    model, x = layers(3)
    compiled = lowtide.apply_passes(model, offload="activations", **AS_WRITTEN)
    with hooks():
        loss = compiled(x).sum()
    loss.backward()
    assert starts_in(lowtide.explain(compiled, x).plans[0].graph)


@pytest.mark.parametrize("failing", ["wait_in", "wait_out"])
def test_an_error_while_transfers_are_under_way(failing, monkeypatch):
    wait, is_armed = getattr(host, failing), False

    def interrupted(*args, **kwargs):
        if is_armed:
            raise KeyboardInterrupt
        return wait(*args, **kwargs)

    monkeypatch.setattr(host, failing, interrupted)
    step, state = whole_step(2, offload="optimizer")
    step()
    is_armed = True
    with pytest.raises(KeyboardInterrupt):
        step()
    read_on_the_host(state)
    gc.collect()
    [torch.ones_like(weight) for weight in state for _ in range(8)]  # takes every freed block


def test_a_copy_that_is_dropped_keeps_its_block_until_it_ends():
    home = torch.empty(2048, 2048, pin_memory=True)
    address = host.start_in(home, torch.device("cuda"))._target.data_ptr()
    assert torch.ones(2048, 2048, device="cuda").data_ptr() == address


def test_state_takes_its_own_size_on_the_host():
    weight = nn.Parameter(torch.zeros(4100, 1024, device="cuda"))
    weight.grad = torch.zeros_like(weight)
    optimizer = lowtide.apply_passes(torch.optim.Adam([weight]), offload="optimizer", executor="aten", strict=True)
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    optimizer.step(), optimizer.step()
    home = on_host(optimizer.state[weight]["exp_avg"])
    assert (home.is_pinned(), home.untyped_storage().nbytes()) == (True, weight.nbytes)
    # The caching host allocator rounds sizes up to a power of two. Only the step's few numbers may come from it.
    assert torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) - before < 1024
