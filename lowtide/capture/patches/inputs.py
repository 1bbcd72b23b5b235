"""Changing how a frame loads an input of its graph, and what the rewrites that do so ask about one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.bytecode_transformation import create_call_function
from torch.fx import Node

from lowtide.compat.dynamo_graphs import attach_refusal
from lowtide.origins import origin_of
from lowtide.remarks import Refusal


def load_through(placeholder: Node, function: Any, *arguments: Any) -> None:
    """Have the frame pass `function(*arguments)` for this input, or with no arguments `function(input)`."""
    load_input = placeholder.meta["grapharg"].reconstruct

    def load(codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from(function.__module__, function.__name__))
        for argument in arguments:
            if isinstance(argument, torch._guards.Source):
                codegen(argument)
            else:
                codegen.append_output(codegen.create_load_const(argument))
        if not arguments:
            load_input(codegen)
        codegen.extend_output(create_call_function(len(arguments) or 1, False))

    placeholder.meta["grapharg"].reconstruct = load


def same_layout(a: Tensor, b: Tensor) -> bool:
    def layout(tensor: Tensor) -> tuple[Any, ...]:  # as text, so that comparing symbolic sizes adds no guard
        sizes = list(map(str, tensor.shape))
        strides = [str(stride) for size, stride in zip(sizes, tensor.stride(), strict=True) if size != "1"]
        return tensor.dtype, tensor.device, sizes, strides

    return a.layout is b.layout is torch.strided and layout(a) == layout(b)


def requires_grad(node: Node) -> bool:
    return getattr(node.meta.get("example_value"), "requires_grad", False)


def refuse_reuse(node: Node, reason: str, hint: str) -> None:
    attach_refusal(node.graph, Refusal("reuse", reason, origin_of(node).source, hint))
