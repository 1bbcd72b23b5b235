"""What leaves the graph: losses whose backward has run, numbers from `.item()`, and state bound to a new tensor."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.output_graph import OutputGraph, collect_reachable_grad_fns
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import SymNodeVariable, TensorVariable, VariableTracker

from lowtide.capture.patches.data import assign_data_in_place, hide_data_writes_from_autograd
from lowtide.capture.patches.intercept import end_graph, intercepts, may_break_graph, notes, restart
from lowtide.capture.patches.numbers import note_assigned_numbers
from lowtide.capture.patches.old_gradients import drop_gradients_first
from lowtide.capture.patches.rebinding import rebind_in_place
from lowtide.capture.scalars import feeds_a_tensor, may_raise


@dataclass
class _Attempt:
    """Kept while Dynamo traces one frame again and again."""

    capture_items: bool = True
    items: list[Any] = field(default_factory=list)


@dataclass
class _Epilogue:
    reads: set[Any] = field(default_factory=set)  # the sources that the code after the graph loads


@intercepts(InstructionTranslator, "run")
def _run(run: Any, tx: Any) -> None:
    attempt = notes(tx.speculation_log, _Attempt)
    attempt.items.clear()
    try:
        run(tx)
    except RestartAnalysis:
        raise
    except Exception:
        if attempt.items:  # most likely a branch on one of them
            _restart_without_items(tx)
        raise
    finally:
        attempt.items.clear()


@intercepts(TensorVariable, "call_method")
def _item(call: Any, tensor: Any, tx: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> VariableTracker:
    """Keep `.item()` from ending the graph, in the hope that the number is only logged or returned."""
    attempt = notes(tx.speculation_log, _Attempt)
    if name == "item" and not (attempt.capture_items or may_break_graph()):  # Dynamo would log advice that is no help
        end_graph("Python reads a number from a tensor", "The update runs in stretches.")
    if name != "item" or not attempt.capture_items or config.capture_scalar_outputs:
        return call(tensor, tx, name, args, kwargs)
    if tensor.dtype is torch.bool:  # it is there to be branched on, and Dynamo would put assertions on it in the graph
        return call(tensor, tx, name, args, kwargs)
    allowed, tx.fake_mode.allow_scalar_outputs = tx.fake_mode.allow_scalar_outputs, True
    try:
        with config.patch(capture_scalar_outputs=True):
            number = call(tensor, tx, name, args, kwargs)
    finally:
        tx.fake_mode.allow_scalar_outputs = allowed
    if isinstance(number, SymNodeVariable):
        attempt.items.append(number.as_proxy().node)
    return number


def _restart_without_items(tx: Any) -> None:
    notes(tx.speculation_log, _Attempt).capture_items = False
    restart(tx, "the step depends on the value of an item()")


@intercepts(OutputGraph, "codegen_suffix")
def _codegen_suffix(generate: Any, output: Any, tx: Any, stack: Any, codegen: Any, *args: Any) -> None:
    generate(output, tx, stack, codegen, *args)
    notes(output, _Epilogue).reads.update(codegen.uses)


@intercepts(OutputGraph, "compile_and_call_fx_graph")
def _finish_graph(finish: Any, output: Any, tx: Any, results: list[Any], root: Any) -> Any:
    if any(feeds_a_tensor(item) or may_raise(item) for item in notes(tx.speculation_log, _Attempt).items):
        _restart_without_items(tx)
    results = [result.call_method(tx, "detach", [], {}) if _is_spent(output, result) else result for result in results]
    note_assigned_numbers(output.side_effects)
    assign_data_in_place(tx, results)
    hide_data_writes_from_autograd(output.graph)
    reads = notes(output, _Epilogue).reads
    drop_gradients_first(output, reads)
    return finish(output, tx, rebind_in_place(tx, results, reads), root)


def _is_spent(output: Any, result: Any) -> bool:
    """Whether a traced backward has consumed part of the autograd graph behind `result`, or an update spoiled it."""
    if not isinstance(result, TensorVariable) or not output.autograd_grad_consumed_grad_fns:
        return False
    value = result.as_proxy().node.meta["example_value"]
    nodes = collect_reachable_grad_fns([(value, None)])
    return not nodes.isdisjoint(output.autograd_grad_consumed_grad_fns) or any(map(_saved_a_changed_tensor, nodes))


def _saved_a_changed_tensor(node: Any) -> bool:
    try:
        for name in dir(node):
            if name.startswith("_saved_") or name == "saved_tensors":
                getattr(node, name)
    except RuntimeError:  # autograd checks the version as it unpacks
        return True
    return False
