"""Everything that plans goes by the `Target`, so that a CPU's tensors can stand for a GPU's."""

import re
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import lowtide
from lowtide.target.devices import Target, planning_for
from lowtide.target.gpus import H100

ROOT = Path(__file__).parents[1]
PLANNING = ("passes", "rewrites", "lowtide/cost", "lowtide/search", "lowtide/target")
# The first two define the target. The last has a kernel, which runs on the real device.
EXEMPT = {"lowtide/target/devices.py", "lowtide/target/gpus.py", "rewrites/decompositions/labels.py"}


def test_no_planning_code_looks_at_a_devices_type():
    bypass = re.compile(r"device\.type|\.is_cuda|(?<!\))\.is_cpu")
    files = [file for folder in PLANNING for file in (ROOT / folder).rglob("*.py")]
    assert {file.relative_to(ROOT).as_posix() for file in files if bypass.search(file.read_text())} == EXEMPT


def test_a_rewrite_follows_the_target():
    """Only on a CPU is a contraction taken in float64."""
    traced = make_fx(lambda a, b: (a[:, None] * b).sum(-1))(torch.ones(30, 40), torch.ones(50, 40))
    assert "float64" in lowtide.run_passes(traced, "contract").code
    with planning_for(Target(H100)):
        code = lowtide.run_passes(traced, "contract").code
    assert "mm.default" in code
    assert "float64" not in code
