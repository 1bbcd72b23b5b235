import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler_and_seed():
    """No test inherits another's compiled code, recompilation count or random state."""
    torch.compiler.reset()
    torch.manual_seed(0)
