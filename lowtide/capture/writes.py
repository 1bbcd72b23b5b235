"""Wrappers around a compiled graph that writes to its inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lowtide.compat.aot import Convention, Prepared
from lowtide.compat.autograd import keeping_versions, version_of
from lowtide.remarks import Edit, Refusal
from lowtide.runtime.overlaps import known_overlaps, overlapping

Run = Callable[..., Any]

OVERLAP = Refusal(
    "capture",
    "the graph writes to a tensor that shares memory with another of its inputs, which the trace did not see, so it "
    "runs eagerly",
    hint=Edit("tie weights by assigning the parameter itself, and copy a NumPy array that views a tensor"),
)


def unless_inputs_overlap(run: Run, instead: Run, prepared: Prepared, convention: Convention) -> Run:
    lifted = prepared.lifted
    # Merged inputs have other positions than the caller's, so any of those may be written.
    written = range(len(lifted) + len(prepared.inputs)) if convention.merges_inputs else convention.written
    known = known_overlaps([*lifted, *prepared.inputs], written)

    def guarded(*args: Any) -> Any:
        return run(*args) if overlapping([*lifted, *args], written) <= known else instead(*args)

    return guarded


def hiding_data_writes(run: Run, prepared: Prepared, convention: Convention) -> Run:
    """A write through `.data` changes no version, in eager as in Dynamo's fake tensors. So a pending backward runs."""
    nodes = enumerate(prepared.module.graph.find_nodes(op="placeholder"))
    written = {at: node.meta["example_value"] for at, node in nodes if at + len(prepared.lifted) in convention.written}
    hidden = [at for at, fake in written.items() if _is_weight(prepared.inputs[at]) and not version_of(fake)]

    def hiding(*args: Any) -> Any:
        with keeping_versions(args[at] for at in hidden):
            return run(*args)

    return hiding if hidden else run


def _is_weight(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf
