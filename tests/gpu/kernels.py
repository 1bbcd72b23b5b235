"""What single ATen calls take of a GPU's memory, beside what the memory model says."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lowtide.target.scratch import scratch_of_call


class Scratch(NamedTuple):
    call: str
    measured: int
    predicted: int


def described(tensor):
    return f"{tensor.dtype}{list(tensor.shape)}{tensor.stride()}"


class Watching(TorchDispatchMode):
    """Fills `seen` with each call's scratch. It counts requested bytes, which the allocator has not yet rounded."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        torch.cuda.reset_peak_memory_stats()
        results = func(*args, **kwargs)
        requested = torch.cuda.memory.memory_stats_as_nested_dict()["requested_bytes"]["all"]
        tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
        if tensors and tensors[0].is_cuda and func.namespace == "aten":
            predicted = scratch_of_call(tensors[0].device, func, args, kwargs, results)
            call = f"{func}{tree_map_only(torch.Tensor, described, (*args, kwargs))}"
            self.seen.add(Scratch(call, requested["peak"] - requested["current"], predicted))
        return results
