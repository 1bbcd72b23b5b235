"""Writes the pickles in this folder. Run it with commit 037bcf6 on the path, never with today's lowtide:

mkdir /tmp/released && git archive 037bcf6 | tar -x -C /tmp/released
PYTHONPATH=/tmp/released python tests/released/make.py
"""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F

import lowtide

X, Y = torch.arange(12.0).reshape(4, 3) / 8, torch.ones(4, 2)


def trained(**options):
    """A compiled model and its compiled optimizer, after one step."""
    torch.manual_seed(0)
    model = lowtide.apply_passes(torch.nn.Linear(3, 2), executor="aten", budget="min", disable=["stream"])
    optimizer = lowtide.apply_passes(torch.optim.AdamW(model.parameters(), lr=0.125), executor="aten", **options)
    F.mse_loss(model(X), Y).backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def results():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    checked = lowtide.verify(
        lowtide.apply_passes(lambda x: F.cross_entropy(model(x), Y), executor="aten", shard_size=2), X
    )
    return {
        "accumulated": lowtide.accumulate(model, F.mse_loss, [(X, Y)], executor="aten"),
        "truncated": lowtide.truncated_backward(
            lambda x, state: (model(x).sum(), x[-1]), X, window=2, state=X[0], executor="aten"
        ),
        "offsets": lowtide.plan_offsets([(0, 2, 8), (1, 3, 4), (2, 4, 8)]),
        # That commit could not pickle a plan, because of the operators in it.
        "verification": replace(checked, report=replace(checked.report, plans=[])),
    }


if __name__ == "__main__":
    assert Path(lowtide.__file__).with_name("sweep").is_dir(), "this is not the released lowtide"
    for name, value in {"trained": trained(), "offloaded": trained(offload="optimizer"), **results()}.items():
        torch.save(value, Path(__file__).with_name(f"{name}.pt"))
