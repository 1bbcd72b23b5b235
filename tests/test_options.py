"""An option that is accepted takes effect, whatever it is given to. Otherwise lowtide raises or warns."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lowtide
from lowtide import errors
from lowtide.capture import torchscript
from lowtide.hosting.tensor import Hosted

ATEN = {"executor": "aten", "strict": True}
OFFLOAD = {"offload": "optimizer", **ATEN}
X = torch.linspace(-1, 1, 4 * 128).view(4, 128)


@pytest.fixture(autouse=True)
def no_warning_is_spent(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())


def network():
    return nn.Sequential(nn.Linear(128, 128, bias=False), nn.Tanh())


class Selecting(nn.Module):
    def forward(self, x):
        return x[x > 0].sin()


def train(call, optimizer, steps=2):
    for _ in range(steps):
        call(X).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def is_on_the_host(optimizer):
    (state,) = optimizer.state.values()
    return isinstance(state["exp_avg"], Hosted) and isinstance(state["exp_avg_sq"], Hosted)


TARGETS = {
    "module": lambda model: lowtide.apply_passes(model, **OFFLOAD),
    "function": lambda model: lowtide.apply_passes(lambda x: model(x), **OFFLOAD),
    "script": lambda model: lowtide.apply_passes(torch.jit.script(model), **OFFLOAD),
    "fx": lambda model: lowtide.apply_passes(torch.fx.symbolic_trace(model), **OFFLOAD),
    "backend": lambda model: torch.compile(model, backend="lowtide", options=OFFLOAD),
}


@pytest.mark.parametrize("target", TARGETS)
def test_offloading_reaches_the_optimizer_of_the_targets_weights(target):
    model = copy.deepcopy(eager := network())
    optimizer, others = (torch.optim.Adam(each.parameters()) for each in (model, eager))
    train(TARGETS[target](model), optimizer)
    train(eager, others)
    assert (is_on_the_host(optimizer), is_on_the_host(others)) == (True, False)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_offloading_reaches_the_optimizer_of_a_head_alone():
    head = nn.Linear(128, 4096, bias=False)
    optimizer = torch.optim.Adam(head.parameters())
    train(lowtide.apply_passes(lambda x: head(x.repeat(32, 1)), **OFFLOAD), optimizer)
    assert is_on_the_host(optimizer)


def test_a_pickled_module_offloads_a_compiled_optimizer():
    model = pickle.loads(pickle.dumps(lowtide.apply_passes(network(), **OFFLOAD)))
    train(model, optimizer := lowtide.apply_passes(torch.optim.Adam(model.parameters()), **ATEN))
    assert is_on_the_host(optimizer)


def test_an_optimizer_may_be_chosen_in_the_middle_of_its_step():
    class Evaluating(torch.optim.Adam):
        def step(self, closure):
            closure()
            super().step()

    torch.optim.Adam(network().parameters())  # from now on its `step` runs hooks too
    model = network()
    optimizer, call = Evaluating(model.parameters()), TARGETS["function"](model)
    for _ in range(2):
        optimizer.step(lambda: call(X).sum().backward())
    assert is_on_the_host(optimizer)


def test_loaded_state_is_offloaded_before_the_first_forward():
    train(model := network(), earlier := torch.optim.Adam(model.parameters()))
    checkpoint = copy.deepcopy(earlier.state_dict())
    optimizer = torch.optim.Adam(lowtide.apply_passes(model, **OFFLOAD).parameters())
    optimizer.load_state_dict(checkpoint)
    assert is_on_the_host(earlier)
    assert is_on_the_host(optimizer)


def test_an_update_under_the_backend_is_offloaded():
    weights = [nn.Parameter(torch.ones(70, 70)) for _ in range(2)]
    eager, optimizer = (torch.optim.Adam([weight]) for weight in weights)
    update = torch.compile(optimizer.step, backend="lowtide", options=OFFLOAD)
    for _ in range(3):
        weights[0].grad = weights[1].grad = torch.randn(70, 70)
        eager.step(), update()
    assert is_on_the_host(optimizer)
    torch.testing.assert_close(*weights)


def test_an_update_whose_state_is_out_of_reach_is_refused():
    weight, moment = nn.Parameter(torch.ones(4)), torch.zeros(4)
    weight.grad = torch.ones(4)
    update = lowtide.apply_passes(torch.no_grad()(lambda: weight.sub_(moment.add_(weight.grad))), **OFFLOAD)
    with pytest.raises(lowtide.LowtideError, match="cannot reach the state"):
        update()
    assert weight.tolist() == [1] * 4


def test_state_that_cannot_move_is_named():
    model = lowtide.apply_passes(network(), **OFFLOAD)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model[0].weight]["history"] = [torch.zeros(1 << 19)]
    with pytest.warns(lowtide.LowtideWarning, match=r"leaves 2\.0 MiB of the state of SGD"):
        optimizer.step()


def test_sharded_state_is_left_to_fsdp():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(lowtide.apply_passes(network(), **OFFLOAD), mesh=init_device_mesh("cpu", (1,)))
        with pytest.raises(lowtide.LowtideError, match="CPUOffloadPolicy"):
            torch.optim.Adam(model.parameters())
        for kind in ("optimizer", "gradients", "weights"):
            with pytest.raises(lowtide.LowtideError, match="CPUOffloadPolicy"):
                lowtide.apply_passes(model, offload=kind)
        with pytest.raises(lowtide.LowtideError, match="CPUOffloadPolicy"):
            model(X)
    finally:
        dist.destroy_process_group()


def test_an_optimizer_has_no_activations():
    with pytest.raises(ValueError, match="cannot move activations"):
        lowtide.apply_passes(torch.optim.Adam(network().parameters()), offload="activations")


def test_activations_that_all_stay_are_named():
    model = lowtide.apply_passes(network(), offload="activations", **ATEN)
    with pytest.warns(lowtide.LowtideWarning, match="moves nothing"):
        train(model, torch.optim.SGD(model.parameters()))


def test_disable_takes_no_switches():
    with pytest.raises(TypeError, match="a list of pass names"):
        lowtide.apply_passes(network(), disable={"shard": False})


def test_a_model_that_disables_a_users_rule_loads_without_it():
    lowtide.register_pass(lambda candidate, context: None, name="mine")
    try:
        data = pickle.dumps(lowtide.apply_passes(eager := network(), disable=["mine"], **ATEN))
    finally:
        lowtide.unregister("mine")
    model = pickle.loads(data)
    torch.testing.assert_close(model(X), eager(X))
    with pytest.raises(ValueError, match="unknown pass 'mine'"):
        lowtide.apply_passes(model, disable=["mine"])


def test_accumulate_does_not_drop_a_budget_to_run_eagerly():
    def loss(output, _):
        torch._dynamo.graph_break()
        return output.sum()

    with pytest.warns(lowtide.LowtideWarning), pytest.raises(lowtide.BudgetError, match="cannot be kept"):
        lowtide.accumulate(network(), loss, [(X, X)], budget="1GiB", executor="aten")


@pytest.mark.parametrize("inner", ["module", "function", "optimizer"])
def test_options_that_a_compiled_caller_replaces_are_named(inner):
    model, options = network(), {"budget": "min", **ATEN}
    optimizer, call = torch.optim.SGD(model.parameters()), lambda x: model(x)
    if inner == "function":
        call = lowtide.apply_passes(call, **options)
    else:
        lowtide.apply_passes(model if inner == "module" else optimizer, **options)
    with pytest.warns(lowtide.LowtideWarning, match="compiled with budget='min' is called by other compiled code"):
        lowtide.apply_passes(lambda: (call(X).sum().backward(), optimizer.step()), **ATEN)()


@pytest.mark.parametrize("inner", ["module", "function"])
def test_another_backend_around_compiled_code_is_named(inner):
    model = network()
    call = lowtide.apply_passes(model if inner == "module" else lambda x: model(x), **ATEN)
    with pytest.warns(lowtide.LowtideWarning, match="Leave torch.compile out"):
        torch.compile(lambda: call(X), backend="eager", fullgraph=True)()


def test_a_script_that_cannot_be_traced_says_so():
    script = torch.jit.script(Selecting())
    with pytest.warns(lowtide.LowtideWarning, match="runs unrewritten"):
        lowtide.apply_passes(script, **ATEN)(X)
    with pytest.raises(lowtide.BudgetError, match="cannot be kept"):
        lowtide.apply_passes(script, budget="1GiB", **ATEN)(X)


@pytest.mark.filterwarnings("error::lowtide.LowtideWarning")
def test_a_script_keeps_its_own_error_under_a_budget():
    model = lowtide.apply_passes(torch.jit.script(network()), budget="1GiB", **ATEN)
    model(X)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(X.T)


def test_strict_raises_if_a_script_fails_only_as_it_is_traced(monkeypatch):
    monkeypatch.setattr(torchscript, "record_calls", None)
    with pytest.raises(lowtide.LowtideError, match="tracing a script failed"):
        lowtide.apply_passes(torch.jit.script(network()), **ATEN)(X)
