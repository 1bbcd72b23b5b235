"""`apply_passes` and the backend as a user meets them: what stays the same, bad input, and failures."""

import copy
import inspect
import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide import errors
from lowtide.execute import generated as kernels
from lowtide.proposals import Proposal
from lowtide.search import beam, planner
from lowtide.search.pipeline import Stage
from tests.helpers import assert_same_as_eager, fired

QUICK = {"executor": "aten", "shard_size": 4}


class Net(nn.Module):
    """A network."""

    def __init__(self):
        super().__init__()
        self.norm, self.head, self.temperature = nn.BatchNorm1d(4), nn.Linear(4, 30), 2.0

    def forward(self, x, labels, *, scale: float = 1.0):
        return scale * F.cross_entropy(self.head(F.dropout(self.norm(x))) / self.temperature, labels)


@pytest.fixture
def data():
    return torch.randn(10, 4), torch.randint(30, (10,))


@pytest.fixture(autouse=True)
def nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())


def test_a_module_keeps_what_other_code_looks_at():
    model = Net()
    keys, signature, weight = list(model.state_dict()), inspect.signature(model.forward), model.head.weight
    assert lowtide.apply_passes(model) is model
    assert (type(model), list(model.state_dict()), inspect.signature(model.forward)) == (Net, keys, signature)
    assert (model.head.weight is weight, model.temperature, model.forward.__name__) == (True, 2.0, "forward")


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_a_copy_is_compiled_and_trains_its_own_weights(data, duplicate):
    model = lowtide.apply_passes(Net(), **QUICK)
    model(*data)
    twin = duplicate(model)
    twin(*data).backward()
    assert model.head.weight.grad is None
    assert twin.head.weight.grad is not None
    assert "shard" in fired(lowtide.explain(twin, *data))


def test_applying_twice_replaces_the_options(data):
    model = lowtide.apply_passes(Net(), **QUICK)
    assert "shard" in fired(lowtide.explain(model, *data))
    assert "shard" not in fired(lowtide.explain(lowtide.apply_passes(model, **QUICK, disable=["shard"]), *data))


def test_hooks_attributes_and_modes_stay_live(data):
    models = [Net()]
    models.append(lowtide.apply_passes(copy.deepcopy(models[0]), **QUICK, strict=True))
    results = []
    for model in models:
        torch.manual_seed(0)
        model.register_forward_hook(lambda module, args, output: output + 1)
        results.append([model(*data)])
        model.temperature = 3.0
        results[-1] += [model(*data, scale=0.5), model.eval()(*data), torch.no_grad()(model)(*data)]
    torch.testing.assert_close(*results)


def test_a_decorator_with_and_without_options():
    @lowtide.apply_passes(executor="aten")
    def double(x):
        """Twice."""
        return 2 * x

    assert (double.__name__, double.__doc__, double(torch.ones(())).item()) == ("double", "Twice.", 2)


def test_the_backend_takes_the_same_options(data):
    assert "shard" in fired(lowtide.explain(torch.compile(Net(), backend="lowtide", options=QUICK), *data))


def test_explain_changes_nothing_and_accounts_for_the_whole_saving(data):
    model = lowtide.apply_passes(Net(), **QUICK)
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    report = lowtide.explain(model, *data)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert abs(report.remainder) < 0.01 * (report.peak_before - report.peak_after)
    assert "test_interface.py:" in str(report)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shardsize": 4}, TypeError, "unknown option 'shardsize' .did you mean 'shard_size'.*budget, executor"),
        ({"disable": ["chunk"]}, ValueError, "unknown pass 'chunk'.*shard.*fold_broadcast"),
        ({"executor": "triton"}, ValueError, "unknown executor 'triton'.*'inductor', 'aten'"),
        ({"shard_size": 0}, ValueError, "at least 1"),
        ({"shard_size": 2.5}, ValueError, "whole number"),
    ],
)
def test_a_bad_option_is_named_with_the_valid_ones(options, error, message, data):
    with pytest.raises(error, match=message):
        lowtide.apply_passes(Net(), **options)
    with pytest.raises(Exception, match=message):
        torch.compile(Net(), backend="lowtide", options=options)(*data)


@pytest.mark.parametrize(("target", "named"), [(3, "int"), (torch.ones(1), "Tensor"), (Net, "the class Net")])
def test_a_bad_target_is_named_with_the_valid_ones(target, named):
    with pytest.raises(TypeError, match=f"nn.Module, a torch.optim.Optimizer or a function, not .*{named}"):
        lowtide.apply_passes(target)


def test_an_error_in_the_users_code_stays_the_users(data):
    class Picky(Net):
        def forward(self, x, labels):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        lowtide.apply_passes(Picky(), **QUICK)(*data)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as raised:
        lowtide.apply_passes(nn.Linear(3, 3), **QUICK)(torch.ones(2, 4))
    assert type(raised.value) is RuntimeError


def test_graph_breaks_run_and_are_reported(data):
    class Branching(Net):
        def forward(self, x, labels):
            x = x * self.norm.weight
            return super().forward(x if x.sum() > 0 else -x, labels)

    report = assert_same_as_eager(Branching(), *data, **QUICK)
    assert "shard" in fired(report)
    assert any("graph break" in each.reason and "test_interface.py:" in each.source for each in report.refusals)


def test_shapes_that_depend_on_data(data):
    class Filtering(Net):
        def forward(self, x, labels):
            return self.head(x)[labels > 3].square().sum()

    assert_same_as_eager(Filtering(), *data, **QUICK)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = assert_same_as_eager(Filtering(), *data, **QUICK)
    assert any("depends on data" in refusal.reason for refusal in report.refusals)


def test_a_sparse_gradient():
    model = nn.Embedding(9, 3, sparse=True)
    lowtide.apply_passes(model, executor="aten")(torch.tensor([1, 1])).sum().backward()
    assert model.weight.grad.to_dense()[1].tolist() == [2, 2, 2]


def raising(candidate, context):
    raise ZeroDivisionError("planted")


def dropping_a_draw(candidate, context):
    graph = candidate.graph
    yield Proposal(graph.but(ops=[op for op in graph.ops if not op.is_random]), [])


def drawing_twice(candidate, context):
    graph = candidate.graph
    yield Proposal(graph.replacing({op: [op.copied({}), op] for op in graph.ops if op.is_random}), [])


@pytest.mark.parametrize(
    ("faulty", "message"), [(raising, "planted"), (dropping_a_draw, "before it is defined"), (drawing_twice, "draws")]
)
def test_a_failing_pass_warns_once_or_raises(faulty, message, data, monkeypatch):
    monkeypatch.setattr(beam, "EARLY", (Stage("contract", faulty),))
    with pytest.warns(lowtide.LowtideWarning, match=message):
        report = assert_same_as_eager(Net(), *data, **QUICK, strict=False)
    assert not report.rewrites
    assert message in report.refusals[0].reason
    with warnings.catch_warnings():
        warnings.simplefilter("error", lowtide.LowtideWarning)
        lowtide.apply_passes(Net(), **QUICK)(*data)
    with pytest.raises(lowtide.LowtideError, match=message):
        lowtide.apply_passes(Net(), **QUICK, strict=True)(*data)


@pytest.mark.parametrize("failing", ["compile_kernels", "finish_compiling"])
def test_a_segment_that_inductor_cannot_compile_runs_as_aten(failing, data, monkeypatch):
    monkeypatch.setattr(kernels, "_shared", {})
    monkeypatch.setattr(kernels, failing, lambda *args: 1 / 0)
    with pytest.warns(lowtide.LowtideWarning, match="Inductor failed"):
        assert_same_as_eager(Net(), *data, shard_size=4, strict=False)


def test_without_a_compiler_aten_is_used(data, monkeypatch):
    monkeypatch.setattr("lowtide.capture.executors.has_cpp_compiler", lambda: False)
    with pytest.warns(lowtide.LowtideWarning, match="no C.. compiler") as caught:
        report = assert_same_as_eager(Net(), *data, shard_size=4)
    assert len([each for each in caught if each.category is lowtide.LowtideWarning]) == 1
    assert {plan.executor for plan in report.plans} == {"aten"}


def test_a_graph_past_the_stated_size_runs_unrewritten(data, monkeypatch):
    monkeypatch.setattr(planner, "MOST_OPS", 5)
    report = assert_same_as_eager(Net(), *data, **QUICK)
    assert not report.rewrites
    assert "at most 5" in report.refusals[0].reason
