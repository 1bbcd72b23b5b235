"""A second process neither traces the backward, plans, nor compiles kernels."""

import os
import subprocess
import sys

SCRIPT = """
import torch, lowtide
from torch._dynamo.utils import counters
from lowtide.cache.store import events

torch.manual_seed(0)
head = torch.nn.Linear(8, 50)
options = dict(shard_size=8, strict=True, disable=["stream", "contract", "fuse_chain"])
loss = lowtide.apply_passes(lambda x, y: torch.nn.functional.cross_entropy(head(x), y), **options)
loss(torch.randn(20, 8), torch.randint(50, (20,))).backward()
print(counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"])
print(*sorted(map("-".join, events)))
print(head.weight.grad.tolist())
"""


def test_a_second_process_reuses_the_trace_the_plan_and_the_kernels(tmp_path):
    def run(hash_seed):
        settings = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "LOWTIDE_CACHE": "1", "PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", SCRIPT]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=True)
        assert "lowtide:" not in done.stderr  # progress is for terminals
        counts, events, gradient = done.stdout.splitlines()
        return tuple(map(int, counts.split())), events, gradient

    (compiled, _), events, gradient = run("1")
    assert compiled > 0
    assert events == "kernels-miss plan-miss trace-miss"
    assert run("2") == ((0, compiled), "kernels-hit plan-hit trace-hit", gradient)
    assert {file.suffix for file in (tmp_path / "lowtide").iterdir()} == {".kernels", ".plan", ".trace"}
    # One kernel's library is cut short, and the other files that the kernels were built from or into are emptied.
    first, *others = (file for suffix in ("main.so", "main.cpp", "py") for file in tmp_path.glob(f"??/*.{suffix}"))
    first.write_bytes(first.read_bytes()[:4096])
    for file in others:
        file.write_bytes(b"")
    assert run("3")[1:] == ("kernels-hit plan-hit trace-hit", gradient)
