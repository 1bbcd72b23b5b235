"""`assert tensor` and `torch._assert(tensor, message)` stay in the graph, as checks that raise `AssertionError`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable
from torch.fx import Node

from lowtide.capture.checks import FROM_ASSERT
from lowtide.capture.patches.intercept import (
    Arguments,
    Keywords,
    Reach,
    end_graph,
    intercepts,
    is_under_handler,
    notes,
    python_function,
    restart,
)

_CHECKS = (torch._assert, torch._check, torch._check_value, torch._check_index, torch._check_type)


@dataclass
class _Asserts:
    """The asserts that follow an update and at which the graph could end, in order."""

    nodes: list[Node] = field(default_factory=list)


@dataclass
class _Attempt:
    most_asserts: int | None = None


@intercepts(OutputGraph, "create_proxy", Reach.BACKWARD)
def _create_proxy(create: Any, output: Any, kind: str, target: Any, *rest: Any, **kwargs: Any) -> Any:
    if target is not torch._assert_async:
        return create(output, kind, target, *rest, **kwargs)
    tx, nodes = output.current_tx, notes(output, _Asserts).nodes
    if "JUMP" in tx.current_instruction.opname:
        (condition, message), keywords = rest
        rest = (condition, f"{FROM_ASSERT}{message}"), keywords
    can_end = _updated_weights(output) and not (is_under_handler(tx) or tx.one_graph or tx.error_on_graph_break)
    if can_end and len(nodes) == notes(tx.speculation_log, _Attempt).most_asserts:
        end_graph("an assert reads the updated weights", "Check them outside the step.")
    proxy = create(output, kind, target, *rest, **kwargs)
    nodes += [proxy.node] if can_end else []
    return proxy


@intercepts(InstructionTranslatorBase, "call_function", Reach.BACKWARD)
def _call_function(call: Any, tx: Any, callee: Any, args: Arguments, kwargs: Keywords) -> None:
    function = python_function(callee)[0]
    is_check = args and any(function is check for check in _CHECKS)
    if is_check and args[0].is_python_constant() and not args[0].as_python_constant():
        end_graph("a check fails", "")  # or the error would be raised while tracing, in Dynamo's wrapping
    if function is torch._assert and len(args) == 2 and args[0].is_tensor() and args[1].is_python_constant():
        message = f"{FROM_ASSERT}{args[1].as_python_constant()}"
        tx.output.create_proxy("call_function", torch._assert_async, (args[0].as_proxy(), message), {})
        tx.push(ConstantVariable.create(None))
    else:
        call(tx, callee, args, kwargs)


@intercepts(OutputGraph, "compile_subgraph")
def _end_before_checking_updates(finish: Any, output: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """End the graph before an assert on the new weights. Writes wait for checks, so old and new would both be held."""
    if asserts := notes(output, _Asserts).nodes:
        after_updates: set[Node] = set()
        for node in output.graph.nodes:
            if node.target is torch.autograd.grad:
                after_updates = _updated_weights(output)
            elif not after_updates.isdisjoint(node.all_input_nodes):
                after_updates.add(node)
        if late := next((node for node in asserts if node in after_updates), None):
            notes(tx.speculation_log, _Attempt).most_asserts = asserts.index(late)
            restart(tx, "an assert reads the updated weights")
    return finish(output, tx, *args, **kwargs)


def _updated_weights(output: Any) -> set[Node]:
    inputs = {node: node.meta.get("example_value") for node in output.graph.find_nodes(op="placeholder")}
    return {node for node, value in inputs.items() if isinstance(value, nn.Parameter) and value._version > 0}
