"""These tests run on a card, or on the stand-in in tools/dry_gpu. docs/gpu.md has the commands."""

import gc
from pathlib import Path

import pytest
import torch

from golden.cases import CASES
from tools.dry_gpu import state
from tools.dry_gpu.races import Races


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.gpu)
            if _is_an_offloading_case(item):
                item.add_marker(pytest.mark.races)
                if item.callspec.params["executor"] == "aten":
                    item.add_marker(pytest.mark.brief)


def _is_an_offloading_case(item):
    name = item.callspec.params.get("name") if hasattr(item, "callspec") else None
    return name in CASES and "offload" in CASES[name].options


@pytest.fixture(autouse=True)
def a_gpu_that_suits(request):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or `make test-dry-gpu`")
    if state.is_active() and state.computes_values() != bool(request.node.get_closest_marker("values")):
        pytest.skip("for the stand-in's other mode")
    yield
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def races(request, a_gpu_that_suits):
    """A test that is marked `races` runs under the checker, and fails if it leaves any found."""
    if not request.node.get_closest_marker("races"):
        yield None
        return
    with Races() as checker:
        yield checker
    assert not checker.found


@pytest.fixture
def cudnn_if_real():
    """The stand-in's cuDNN has no recurrent layers, and its batch norm gives no values."""
    with torch.backends.cudnn.flags(enabled=not state.is_active()):
        yield


@pytest.fixture(autouse=True)
def no_printing_of_stale_memory(monkeypatch):
    """torch 2.11's guards print weights. That loops over a count from the device, which is arbitrary here."""
    if state.is_active() and not state.computes_values():
        usual = torch._tensor_str._tensor_str
        monkeypatch.setattr(
            torch._tensor_str, "_tensor_str", lambda x, indent: "..." if x.is_cuda else usual(x, indent)
        )
