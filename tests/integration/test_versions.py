"""A torch newer than the tested ones, played by this one in a process of its own."""

import subprocess
import sys

import pytest

PROGRAM = """
import warnings, torch, torch._dynamo, torch._functorch.aot_autograd
torch.__version__ = "{version}"
{damage}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import lowtide
    for _ in range(2):
        model = lowtide.apply_passes(torch.nn.Linear(2, 1), executor="aten")
    lowtide.apply_passes(executor="aten")(model.__call__)(torch.ones(3, 2)).sum().backward()
assert model.weight.grad.tolist() == [[3, 3]]
print(*(each.message for each in caught if each.category is lowtide.LowtideWarning), sep="\\n")
print("compiled:", "forward" in vars(model))
try:
    lowtide.apply_passes(model, strict=True)
except lowtide.LowtideError as error:
    print("strict:", error)
"""
NEEDED_AT_IMPORT = "torch._functorch.aot_autograd.prepare_aot_module_simplified"
NEEDED_IN_BACKWARD = "torch._C._will_engine_execute_node"


def run(version, gone=None):
    program = PROGRAM.format(version=version, damage=f"del {gone}" if gone else "")
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_a_newer_torch_gets_a_warning_and_is_used():
    done = run("2.100.0.dev20300101+cpu")
    assert done.returncode == 0, done.stderr
    warning, compiled = done.stdout.splitlines()
    assert "is newer than" in warning
    assert compiled == "compiled: True"


@pytest.mark.parametrize("gone", [NEEDED_AT_IMPORT, NEEDED_IN_BACKWARD])
def test_without_a_private_name_the_code_runs_unrewritten(gone):
    done = run("3.0.0", gone)
    assert done.returncode == 0, done.stderr
    _, warning, compiled, strict = done.stdout.splitlines()
    assert gone.rpartition(".")[2] in warning
    assert "runs unrewritten" in warning
    assert compiled == "compiled: False"
    assert strict.startswith("strict: using torch 3.0.0 failed")


def test_on_a_tested_torch_a_failed_import_is_not_hidden():
    assert "ImportError" in run("2.14.1", NEEDED_AT_IMPORT).stderr
