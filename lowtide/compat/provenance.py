"""Tying traced ops to the forward calls that they differentiate, and to the checkpoints that they are in."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch.autograd_function import autograd_function_apply
from torch.fx import traceback
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from lowtide.compat.caches import is_checkpoint

_COPIED = ("stack_trace", "nn_module_stack")
# Ops inherit a call's "custom" notes. Only later versions than torch 2.11 say which come from a backward themselves.
_IN_BACKWARD = "lowtide_backward"
_IN_CHECKPOINT = "lowtide_checkpoint"
_REPEATED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


@contextmanager
def numbering_backward_ops(module: fx.GraphModule) -> Iterator[None]:
    """Traced in here, each such op gets the sequence number of its autograd node, as under AOTAutograd's backward."""
    added = []
    for node in module.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        node.meta["custom"] = {**node.meta.get("custom", {}), _IN_BACKWARD: True}
        with module.graph.inserting_before(node):
            added.append(module.graph.call_function(_number_nodes, (node.args[:1], node.kwargs.get("outputs"))))
    try:
        yield
    finally:
        for node in added:
            module.graph.erase_node(node)


def number_checkpoints(module: fx.GraphModule) -> None:
    """Note on the calls inside each checkpoint which one that is. torch 2.11's own note misses autograd functions."""
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    bodies = [_body(part, node) for part in parts for node in part.graph.nodes if is_checkpoint(node.target)]
    for number, body in enumerate(bodies):
        pending = [body]
        for part in pending:
            for node in part.graph.nodes:
                node.meta["custom"] = {**node.meta.get("custom", {}), _IN_CHECKPOINT: number}
                if node.target is autograd_function_apply:
                    pending.append(_body(part, node))


def in_another_call(meta: dict[str, Any], call: int) -> dict[str, Any]:
    """The notes for a copy of a traced op. Its checkpoint and its autograd node are not the original's."""
    notes, custom = {key: value for key, value in meta.items() if key != "seq_nr"}, meta.get("custom") or {}
    if (number := custom.get(_IN_CHECKPOINT, meta.get("ac_graph_id"))) is not None:
        notes["custom"] = {**custom, _IN_CHECKPOINT: (call, number)}
    return notes


def checkpoint_of(node: fx.Node) -> Hashable | None:
    """The number of the checkpoint that repeats a traced op. None if there is none, or if its policy saves the op."""
    if node.meta.get("recompute", CheckpointPolicy.PREFER_RECOMPUTE) not in _REPEATED:
        return None
    return (node.meta.get("custom") or {}).get(_IN_CHECKPOINT, node.meta.get("ac_graph_id"))


def _body(module: fx.GraphModule, call: Any) -> Any:
    return module.get_submodule(call.args[0].target)


def copy_forward_origins(module: fx.GraphModule) -> None:
    first: dict[int, fx.Node] = {}
    for node in module.graph.nodes:
        if _IN_BACKWARD in (node.meta.get("custom") or ()):
            node.meta["autograd_backward"] = True
        if "seq_nr" in node.meta and (origin := first.setdefault(node.meta["seq_nr"], node)) is not node:
            is_unattributed = node.meta.get("autograd_backward") and "fwd_nn_module_stack" not in node.meta
            node.meta.update({key: origin.meta[key] for key in _COPIED if is_unattributed and key in origin.meta})


def _number_nodes(*outputs: Any) -> None:
    pending, seen = [each.grad_fn for each in tree_leaves(outputs) if isinstance(each, Tensor)], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_prehook(partial(_enter, node._sequence_nr()))
            node.register_hook(lambda *_: traceback.reset_grad_fn_seq_nr())
            pending += (following for following, _ in node.next_functions)


def _enter(number: int, gradients: Any) -> None:
    traceback.set_grad_fn_seq_nr(number)
