"""FX in and FX out: `run_passes` and `to_fx`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import lowtide
from lowtide.measure.meter import working_bytes


def head(hidden, weight, target):
    loss = F.cross_entropy(hidden @ weight.T, target)
    return {"loss": loss, "gradients": torch.autograd.grad(loss, (hidden, weight))}


def head_inputs(rows=500, dtype=torch.float64):
    hidden, weight = (torch.randn(count, 16, dtype=dtype, requires_grad=True) for count in (rows, 1001))
    return hidden, weight, torch.randint(1001, (rows,))


def rules(module):
    return {rewrite.rule for rewrite in module.meta["rewrites"]}


def calls(module):
    return {getattr(node.target, "__name__", None) for part in graphs(module) for node in part.graph.nodes}


def graphs(module):
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


@pytest.fixture(scope="module")
def traced():
    return make_fx(head)(*head_inputs())


def test_one_pass_runs_alone_and_lowers_the_measured_peak(traced):
    code, inputs = traced.code, head_inputs()
    sharded = lowtide.run_passes(traced, "shard")
    assert (rules(sharded), traced.code) == ({"shard"}, code)
    assert_close(sharded(*inputs), head(*inputs))
    held, peak = sum(each.nbytes for each in inputs), working_bytes(lambda: sharded(*inputs))
    assert peak == pytest.approx(sharded.meta["peak"] - held, rel=0.02)
    assert 5 * peak < sharded.meta["peak_before"]


def test_no_pass_and_all_passes(traced):
    inputs = head_inputs()
    plain, rewritten = lowtide.run_passes(traced, []), lowtide.run_passes(traced)
    assert not rules(plain)
    assert {"shard", "reuse"} <= rules(rewritten)
    assert_close((plain(*inputs), rewritten(*inputs)), (head(*inputs),) * 2)
    assert "f64[500, 1001]" in plain.print_readable(print_output=False)
    text = rewritten.print_readable(print_output=False)
    assert "f64[500, 1001]" not in text
    assert "aten.addmm_.default" in text  # in the loop's body
    assert lowtide.run_passes(traced).code == rewritten.code


def test_the_result_is_an_ordinary_graph(traced):
    inputs, rewritten = head_inputs(), copy.deepcopy(lowtide.run_passes(traced, shard_size=64))
    for part in graphs(rewritten):
        part.graph.lint()
        part.graph.eliminate_dead_code()
        part.recompile()
    assert_close(rewritten(*inputs), head(*inputs))
    with torch.no_grad():
        assert_close(fx.Interpreter(rewritten).run(*inputs), rewritten(*inputs))
    with pytest.raises(ValueError, match=r"made for hidden_1 = float64\[500, 16\].*not float64\[600, 16\]"):
        rewritten(*head_inputs(600))


def test_symbolic_sizes_stay_symbolic():
    def shifted(hidden, weight, target):
        loss = F.cross_entropy((hidden @ weight.T)[:, :-1].flatten(0, 1), target[:, 1:].flatten())
        return loss, *torch.autograd.grad(loss, weight)

    def inputs(batch, length):
        hidden, weight, target = head_inputs(batch * length)
        return hidden.detach().view(batch, length, 16), weight, target.view(batch, length)

    sharded = lowtide.run_passes(make_fx(shifted, tracing_mode="symbolic")(*inputs(3, 11)), "shard", shard_size=8)
    assert "for_each_shard" in calls(sharded)
    for given in (inputs(3, 11), inputs(5, 7)):
        assert_close(sharded(*given), shifted(*given))
    with pytest.raises(ValueError, match="made for sizes with"):
        sharded(*inputs(1, 7))
    with pytest.raises(ValueError, match="made for target"):
        sharded(*inputs(3, 11)[:2], inputs(3, 12)[2])


def test_writes_to_inputs_constants_and_checks():
    def step(hidden, weight, target, moment):
        (gradient,) = torch.autograd.grad(F.cross_entropy(hidden @ weight.T * torch.tensor([0.5]), target), weight)
        with torch.no_grad():
            old = weight.sum(1)
            weight.sub_(moment.mul_(0.9).add_(gradient), alpha=0.1)
        return old

    ours = (*head_inputs(40), torch.randn(1001, 16, dtype=torch.float64))
    rewritten = lowtide.run_passes(make_fx(step)(*copy.deepcopy(ours)), shard_size=16)
    eagers = copy.deepcopy(ours)
    assert_close((rewritten(*ours), ours), (step(*eagers), eagers))
    with pytest.raises(IndexError, match="Target 2000 is out of bounds"):
        rewritten(*ours[:2], torch.full((40,), 2000), ours[3])
    assert_close(ours, eagers)
    with pytest.raises(ValueError, match="shares memory"):
        rewritten(*ours[:3], ours[1])


def test_a_recomputed_draw_is_replayed():
    def tower(x):
        y = x
        for _ in range(6):
            y = y * torch.rand(x.shape)
        return torch.autograd.grad(y.sum(), x)

    x = torch.randn(128, 128, requires_grad=True)
    rewritten = lowtide.run_passes(make_fx(tower)(x), "recompute", budget=5 * x.nbytes)
    assert {"recorded", "replayed"} <= calls(rewritten)
    results = [(torch.manual_seed(1) and run(x), torch.rand(1)) for run in (rewritten, tower)]
    assert_close(*results)


def test_dropout_on_a_transposed_tensor_draws_eagers_mask():
    def dropped(x, p):
        return F.dropout(x.T, p)

    x = torch.randn(6, 7)
    rewritten = lowtide.run_passes(make_fx(dropped)(x, 0.3), [])
    assert_close(*(torch.manual_seed(1) and run(x, 0.3) for run in (rewritten, dropped)))


def test_returned_logits_are_computed_on_demand():
    def scored(hidden, weight, target):
        logits = hidden @ weight.T
        return F.cross_entropy(logits, target), logits

    inputs = head_inputs(40)
    rewritten = lowtide.run_passes(make_fx(scored, tracing_mode="symbolic")(*inputs), shard_size=16)
    assert "on_demand" in calls(rewritten)
    loss, logits = rewritten(*inputs)
    assert_close((loss, logits + 0), scored(*inputs))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True))

    def forward(self, x, scale=2):
        return self.layers(x) * scale


@pytest.mark.parametrize("tracer", ["symbolic_trace", "export"])
def test_a_module_keeps_its_signature_and_shares_its_state(tracer):
    x, eager = torch.randn(5, 4), Net()
    if tracer == "export":
        module = torch.export.export(copy.deepcopy(eager), (x,)).module()
        rewritten = lowtide.run_passes(module, "reuse")
    else:
        module = fx.symbolic_trace(copy.deepcopy(eager))
        with pytest.raises(ValueError, match="pass inputs="):
            lowtide.run_passes(module)
        rewritten = lowtide.run_passes(module, "reuse", inputs=(x,))
        with pytest.raises(ValueError, match="made for scale = 2, not 3"):
            rewritten(x, 3)
    assert_close(rewritten(x=x), eager(x))
    assert_close((module.state_dict(), rewritten.state_dict()), (eager.state_dict(),) * 2)


def assert_the_plan_as_fx_gives_the_drivers_results(loss_of, inputs, **options):
    """Returns the module's code."""
    compiled = lowtide.apply_passes(loss_of, executor="aten", strict=True, **options)
    (plan,) = lowtide.explain(compiled, *inputs).plans
    loss, module = compiled(*inputs), lowtide.to_fx(plan)
    (hidden, weight, _), tangent = inputs, torch.full_like(loss, 0.37)
    ordered = [{x.shape: x for x in inputs}[value.shape] for value in plan.graph.inputs]
    gradients = dict(zip((hidden, weight), torch.autograd.grad(loss, (hidden, weight), tangent), strict=True))
    assert_close(module(*ordered, tangent), (loss, *map(gradients.get, ordered)), rtol=0, atol=0)
    return "".join(part.code for part in graphs(module))


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, "in_memory_of"), (torch.bfloat16, "add_product")])
def test_a_plan_becomes_a_joint_graph(dtype, expected):
    def loss_of(hidden, weight, target):
        return F.cross_entropy(2 * hidden @ weight.T, target)

    inputs = head_inputs(dtype=dtype)
    assert expected in assert_the_plan_as_fx_gives_the_drivers_results(loss_of, inputs, shard_size=48, budget="min")


def test_what_cannot_be_done_is_an_error(traced):
    for error, message, call in [
        (ValueError, "did you mean 'shard'", lambda: lowtide.run_passes(traced, "shards")),
        (TypeError, "does not take executor", lambda: lowtide.run_passes(traced, executor="inductor")),
        (TypeError, "takes a torch.fx.GraphModule", lambda: lowtide.run_passes(head)),
        (TypeError, "takes a plan", lambda: lowtide.to_fx(traced)),
        (ValueError, "rewritten already", lambda: lowtide.run_passes(lowtide.run_passes(traced, []))),
        (lowtide.BudgetError, "cannot be met", lambda: lowtide.run_passes(traced, "reuse", budget="1MiB")),
    ]:
        with pytest.raises(error, match=message):
            call()
    with pytest.raises(lowtide.LowtideError, match="depends on data"):
        lowtide.run_passes(fx.symbolic_trace(lambda x: x.nonzero()), inputs=(torch.ones(3),))
