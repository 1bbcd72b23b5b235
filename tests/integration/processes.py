"""Runs functions on several gloo processes, which meet through a file."""

import os
import sys
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def on_ranks(count, folder, scenarios):
    """For each scenario, a function without arguments, the tracebacks of the ranks on which it failed."""
    torch.multiprocessing.spawn(_run, (count, folder, scenarios), nprocs=count)
    outcomes = [torch.load(folder / f"{rank}.pt") for rank in range(count)]
    missing = "not run, since an earlier scenario failed"
    return {name: [failure for each in outcomes if (failure := each.get(name, missing))] for name in scenarios}


def assert_passed(failures):
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def _run(rank, count, folder, scenarios):
    """It stops at a failure, after which the ranks may be out of step."""
    torch.set_num_threads(1)
    os.chdir(folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(folder / "store"), count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(minutes=3))
    outcomes = {}
    try:
        for name, scenario in scenarios.items():
            torch.compiler.reset()
            scenario()
            outcomes[name] = ""
    except BaseException:
        outcomes[name] = traceback.format_exc()
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.destroy_process_group()
