"""Chooses `executor="aten"` where no kernels can be generated.

This comes before tracing. A plan for fused kernels that ran unfused would need far more memory than it predicts.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, fx

from lowtide.compat.dispatch import tree_leaves
from lowtide.compat.inductor import has_cpp_compiler
from lowtide.compat.triton import triton_obstacle
from lowtide.errors import warn_once
from lowtide.options import Options


def runnable_here(options: Options, module: fx.GraphModule) -> Options:
    if options.executor == "inductor" and (obstacle := next(_obstacles(module), None)):
        warn_once(obstacle, f'{obstacle}, so executor="aten" is used. It is slower, and as exact.')
        return replace(options, executor="aten")
    return options


def _obstacles(module: fx.GraphModule) -> Iterator[str]:
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    examples = tree_leaves([node.meta.get("example_value") for graph in graphs for node in graph.nodes])
    kinds = {(each.device, each.dtype is torch.bfloat16) for each in examples if isinstance(each, Tensor)}
    if all(device.type == "cpu" for device, _ in kinds) and not has_cpp_compiler():
        yield "no C++ compiler was found"
    for device, in_bfloat16 in kinds:
        if obstacle := triton_obstacle(device, in_bfloat16=in_bfloat16):
            yield obstacle
