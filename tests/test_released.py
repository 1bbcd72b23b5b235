"""What the first release offered by name keeps working, and so do its pickles, which tests/released/make.py wrote."""

import importlib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import lowtide
from lowtide.capture.module import CompiledForward
from lowtide.capture.optimizer import CompiledStep
from lowtide.moved import NEW_NAMES
from tests.released.make import X, Y, results, trained

NAMES = {
    "lowtide": "Accumulated BudgetError LowtideError LowtideWarning MismatchError Report Truncated Verification "
    "accumulate apply_passes explain plan_offsets truncated_backward verify",
    "lowtide.rewrites.sites": "Replacement everywhere",
    "lowtide.verify": "MismatchError Verification verify",
}


def load(name):
    return torch.load(Path(__file__).with_name("released") / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("module", NAMES)
def test_released_names_can_be_imported(module):
    assert set(NAMES[module].split()) <= set(vars(importlib.import_module(module)))


def test_old_modules_are_the_new_ones():
    for old, new in NEW_NAMES.items():
        assert importlib.import_module(old) is importlib.import_module(new)
    assert set(NAMES["lowtide"].split()) <= set(lowtide.__all__)
    assert lowtide.verify is lowtide.checking.verify  # the function, although a module had the same name


def test_the_entry_point_of_an_old_installation_compiles():
    backend = EntryPoint("lowtide", "lowtide.capture.backend:backend", "torch_dynamo_backends").load()
    doubled = torch.compile(lambda x: x * 2, backend=backend, options={"executor": "aten", "strict": True})
    assert doubled(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(("name", "options"), [("trained", {}), ("offloaded", {"offload": "optimizer"})])
def test_a_pickled_model_and_optimizer_train_on(name, options):
    (model, optimizer), (twin, twins_optimizer) = load(name), trained(**options)
    assert isinstance(model.forward, CompiledForward)
    assert isinstance(optimizer.step, CompiledStep)
    assert (model.forward.options, optimizer.step.options) == (twin.forward.options, twins_optimizer.step.options)
    for each, its_optimizer in ((model, optimizer), (twin, twins_optimizer)):
        F.mse_loss(each(X), Y).backward()
        its_optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], twins_optimizer.state_dict()["state"])
    assert optimizer.state[model.weight]["step"] == 2


def test_pickled_results_equal_todays():
    today = results()
    old = {name: load(name) for name in today}
    assert list(map(type, old.values())) == list(map(type, today.values()))
    for name in ("accumulated", "truncated"):
        torch.testing.assert_close(vars(old[name]), vars(today[name]))
    assert (old["offsets"].size, old["offsets"].ratio) == (12, 1.0)
    assert f"The same as eager in all {today['verification'].compared} results" in str(old["verification"])
    assert "shard" in str(old["verification"].report)
    assert old["verification"].report.to_dict().keys() == today["verification"].report.to_dict().keys()
