"""These tests run on a card, or on the stand-in in tools/dry_gpu. docs/gpu.md has the commands."""

import gc
from pathlib import Path

import pytest
import torch

from tools.dry_gpu import state


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.gpu)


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


@pytest.fixture
def cudnn_if_real():
    """The stand-in's cuDNN has no recurrent layers, and its batch norm gives no values."""
    with torch.backends.cudnn.flags(enabled=not state.is_active()):
        yield
