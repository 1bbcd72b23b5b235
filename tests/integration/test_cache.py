"""A second process compiles no kernels."""

import os
import subprocess
import sys

SCRIPT = """
import torch, lowtide
from torch._dynamo.utils import counters

head = torch.nn.Linear(8, 50)
loss = lowtide.apply_passes(lambda x, y: torch.nn.functional.cross_entropy(head(x), y), shard_size=8, strict=True)
loss(torch.randn(20, 8), torch.randint(50, (20,))).backward()
print(counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"])
"""


def test_a_second_process_reuses_compiled_kernels(tmp_path):
    def misses_and_hits():
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        run = subprocess.run(
            [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True
        )
        assert "lowtide:" not in run.stderr  # progress is for terminals
        return tuple(map(int, run.stdout.split()))

    compiled, _ = misses_and_hits()
    assert compiled > 0
    assert misses_and_hits() == (0, compiled)
