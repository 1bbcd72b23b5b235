"""TorchScript modules and FX graph modules train through `apply_passes` as Python modules do."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lowtide
from lowtide.capture import torchscript
from lowtide.measure.compare import assert_same
from lowtide.measure.meter import working_bytes
from tests.helpers import forward_and_backward

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")

OPTIONS = {"executor": "aten", "shard_size": 7, "strict": True}


class Net(nn.Module):
    def __init__(self, middle=None, classes=101):
        super().__init__()
        self.first, self.head = nn.Linear(8, 8), nn.Linear(8, classes)
        self.middle = middle or nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.double()

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        hidden = self.middle(self.first(x.view(x.size(0) * x.size(1), 8)))
        return F.cross_entropy(self.head(hidden), target)


def data(rows=10, classes=101):
    return torch.randn(rows, 3, 8, dtype=torch.float64), torch.randint(classes, (rows * 3,))


def loaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def warmed(module, args):
    for _ in range(3):
        module(*args).backward()
    module.zero_grad()
    return module


FORMS = {
    "scripted": lambda model, args: torch.jit.script(model),
    "traced": lambda model, args: torch.jit.trace(model, args, check_trace=False),
    "loaded": lambda model, args: loaded(torch.jit.script(model)),
    "warmed": lambda model, args: warmed(torch.jit.script(model), args),
    "symbolic_trace": lambda model, args: torch.fx.symbolic_trace(model),
    "exported": lambda model, args: torch.export.export(model, args).module(),
}


def twins(model, form="scripted", args=(), **options):
    """The converted model twice over, the second through `apply_passes`."""
    pair = []
    for _ in range(2):
        torch.manual_seed(0)
        pair.append(FORMS[form](copy.deepcopy(model), args))
    return pair[0], lowtide.apply_passes(pair[1], **OPTIONS | options)


def assert_same_step(eager, compiled, *args, **kwargs):
    with torch.jit.optimized_execution(False):
        expected = forward_and_backward(eager, args, kwargs, 0.37)
    actual = forward_and_backward(compiled, args, kwargs, 0.37)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-13)


def script_refusals(compiled, *args):
    return [refusal for refusal in lowtide.explain(compiled, *args).refusals if refusal.rule == "torchscript"]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_exact_and_never_holds_the_logits(form):
    args = data(rows=100, classes=1000)
    eager, compiled = twins(Net(classes=1000), form, args)
    assert_same_step(eager, compiled, *args)
    assert list(compiled.state_dict()) == list(eager.state_dict())
    assert "shard" in {rewrite.rule for rewrite in lowtide.explain(compiled, *args).rewrites}
    assert working_bytes(lambda: compiled(*args).backward()) < 300 * 1000 * 8 / 2


class Knobs(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.temperature, self.offset = nn.Parameter(torch.randn(8).double()), 2.0, torch.ones(8)

    def forward(self, x: Tensor, shift: float = 0.5, mask: Tensor | None = None) -> tuple[Tensor, dict[str, int]]:
        x = x * self.weight / self.temperature + self.offset + torch.tensor([shift, float(x.size(0))]).sum()
        with torch.no_grad():
            largest = x.max()
        if mask is not None:
            x = x * mask
        return F.dropout(x / largest + x.detach(), 0.5, self.training).sin().sum(), {"rows": x.size(0)}


def test_whatever_a_script_can_branch_on_is_seen_to_change():
    eager, compiled = pair = twins(Knobs())
    x = data()[0]
    assert not script_refusals(compiled, x)
    assert_same_step(*pair, x)
    assert_same_step(*pair, x[:4], shift=2.0)
    assert_same_step(*pair, x, mask=x > 0)
    for change in (nn.Module.eval, lambda m: setattr(m, "temperature", 3.0), lambda m: m.offset.add_(1)):
        change(eager), change(compiled)
        assert_same_step(*pair, x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x.unsqueeze(1))[0].squeeze(1)


def test_a_fused_recurrent_layer_runs_between_graphs():
    (x, target), (eager, compiled) = data(), twins(Net(Recurrent()).float())
    torch.testing.assert_close(*(forward_and_backward(each, (x.float(), target), {}, 1) for each in (compiled, eager)))
    assert "shard" in {rewrite.rule for rewrite in lowtide.explain(compiled, x.float(), target).rewrites}


def test_autocast():
    x, target = data()
    eager, compiled = twins(Net(nn.Tanh()).float(), shard_size=None)
    with torch.autocast("cpu", torch.bfloat16):
        lowered, expected = compiled(x.float(), target), eager(x.float(), target)
    assert_same(lowered, expected, expected.double())
    assert lowered != compiled(x.float(), target)


def test_the_new_module_shares_the_old_ones_parameters_and_can_be_copied_and_saved():
    script, args = torch.jit.script(Net(nn.Tanh())), data()
    compiled = lowtide.apply_passes(lowtide.apply_passes(script), **OPTIONS)
    twin, before = copy.deepcopy(compiled), compiled(*args)
    before.backward()
    torch.optim.SGD(compiled.parameters(), lr=0.1).step()
    assert compiled(*args) < before
    torch.testing.assert_close(compiled(*args), script(*args))
    torch.testing.assert_close(compiled(*args), loaded(compiled.script)(*args))
    torch.testing.assert_close(twin(*args), before)


class Branches(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if bool(x.sum() > 0):
            return x.sin()
        return x.cos()


class Selects(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * x[x > 0].size(0) / 100


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return x * self.calls


class CallsPython(nn.Module):
    @torch.jit.ignore
    def helper(self, x: Tensor) -> Tensor:
        return x.sin()

    def forward(self, x: Tensor) -> Tensor:
        return self.helper(x)


class Scales(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / x.abs().max().item()


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (Selects, "depends on a tensor's values"),
        (Counts, "assigns to the attribute middle.calls"),
        (CallsPython, "calls back into Python"),
        (Scales, "keeps changing"),
    ],
)
def test_what_a_trace_would_lose_runs_unrewritten_with_the_reason(middle, reason, monkeypatch):
    monkeypatch.setattr(lowtide.errors, "_warned", set())
    eager, compiled = twins(Net(middle()))
    x, target = data()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for factor in (100, -100, 7):
            assert_same_step(eager, compiled, factor * x, target)
    assert any(reason in str(each.message) for each in said if each.category is lowtide.LowtideWarning)
    (refusal,) = script_refusals(compiled, x, target)
    assert reason in refusal.reason
    assert ("test_torchscript.py" in str(refusal.source)) == (middle in (Selects, Scales))


def paths_of(compiled):
    return sum(map(len, compiled._traces.known.values()))


class Compares(nn.Module):
    """The numbers differ at every call, and the paths do not."""

    def forward(self, x: Tensor) -> Tensor:
        if 0 < int((x > 0).sum()) and x.sum().item() > 0.5:  # noqa: SIM300
            return x.sin()
        return x.cos()


class BranchesLate(nn.Module):
    """The check has to repeat a norm, two draws and a write through a view, and leave no trace of them."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("calls", torch.zeros(2))

    def forward(self, x: Tensor) -> Tensor:
        noise = torch.rand_like(x)
        self.calls[1].add_(1)
        hidden = F.dropout(self.norm(x), 0.5)
        if bool(hidden.sum() * (self.calls.sum() % 2 - 0.5) > 0):
            return hidden.sin() + noise
        return hidden.cos()


@pytest.mark.parametrize("middle", [Branches, Compares, BranchesLate])
def test_each_path_is_traced_once_and_chosen_by_a_check(middle):
    eager, compiled = twins(Net(middle()))
    for shift in (3, -3, 2, -2):
        x, target = data()
        direction = eager.first.weight.detach().sum(0)
        assert_same_step(eager, compiled, x / 10 + shift * direction, target)
    assert paths_of(compiled) == 2
    assert not script_refusals(compiled, x / 10 + direction, target)


class Validates(nn.Linear):
    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        if bool((rows >= x.size(0)).any()):
            rows = rows.clamp(max=x.size(0) - 1)
        assert bool(x[rows].isfinite().all()), "not finite"
        return F.linear(x[rows], self.weight, self.bias).sum()


def test_a_check_ends_where_the_path_differs_and_a_scripts_own_error_is_kept():
    eager, compiled = twins(Validates(8, 8).double())
    x = data()[0]
    for rows in ([0, 1], [0, 99]):
        assert_same_step(eager, compiled, x, torch.tensor(rows))
    with pytest.raises(torch.jit.Error, match="not finite"):
        compiled(x / 0, torch.tensor([0, 1]))
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(x, torch.tensor([0, -99]))
    assert_same_step(eager, compiled, x, torch.tensor([2, 1]))


class Decoder(nn.Module):
    """The stack reads its mask, to see whether that is causal. The loss is read too."""

    def __init__(self):
        super().__init__()
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 1)
        self.head = nn.Linear(8, 1000)
        self.double()

    def forward(self, x: Tensor, mask: Tensor, target: Tensor) -> Tensor:
        loss = F.cross_entropy(self.head(self.body(x, mask)).flatten(0, 1), target)
        return loss if float(loss) < 50 else loss.log()


def test_a_transformer_that_reads_its_mask_and_its_loss_never_holds_the_logits():
    (x, target), (eager, compiled) = data(rows=100, classes=1000), twins(Decoder(), shard_size=32)
    causal = nn.Transformer.generate_square_subsequent_mask(3, dtype=torch.float64)
    for mask in (causal, causal.T.contiguous(), causal):
        assert_same_step(eager, compiled, x, mask, target)
    assert paths_of(compiled) == 2
    assert working_bytes(lambda: compiled(x, causal, target).backward()) < 300 * 1000 * 8 / 2


def test_a_script_inside_python_code_is_named_and_the_advice_works(monkeypatch):
    monkeypatch.setattr(lowtide.errors, "_warned", set())
    script, args = torch.jit.script(Net(nn.Tanh())), data()
    with pytest.warns(lowtide.LowtideWarning, match="script Net is called by compiled code"):
        lowtide.apply_passes(lambda *args: 2 * script(*args), **OPTIONS)(*args)
    inner = lowtide.apply_passes(script, **OPTIONS)
    outer = lowtide.apply_passes(lambda *args: 2 * inner(*args), **OPTIONS)
    assert "shard" in {rewrite.rule for rewrite in lowtide.explain(outer, *args).rewrites}


def test_a_traced_constant_that_is_written_to_changes_on_every_call():
    class Drifts(nn.Module):
        def forward(self, x):
            return x + offset.add_(1)

    offset, x = torch.zeros(3), torch.zeros(3)
    compiled = lowtide.apply_passes(torch.jit.trace(Drifts(), x, check_trace=False), **OPTIONS)
    assert torch.equal(compiled(x) + 1, compiled(x))
    assert "writes to a constant" in script_refusals(compiled, x)[0].reason


def test_the_number_of_traces_is_bounded(monkeypatch):
    monkeypatch.setattr(torchscript, "MOST_TRACES", 1)
    eager, compiled = twins(Net())
    for rows in (4, 5):
        assert_same_step(eager, compiled, *data(rows))
    assert not script_refusals(compiled, *data(4))
    assert "other shapes" in script_refusals(compiled, *data(5))[0].reason


def test_bad_calls_raise_torchscripts_own_errors():
    _, compiled = twins(Net())
    x, target = data()
    with pytest.raises(RuntimeError, match="missing value for argument 'target'"):
        compiled(x)
    with pytest.raises((RuntimeError, ValueError), match="batch_size"):
        compiled(x, target[1:])


class Translator(nn.Module):
    """Attention hands its dropouts transposed tensors."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True).double()

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(self.layer(x).transpose(0, 2), 0.5).cumsum(0).square().mean()


def test_dropout_of_transposed_tensors_draws_the_scripts_masks():
    eager, compiled = twins(Translator())
    assert_same_step(eager, compiled, data()[0])
