"""Signals that a graph holds wait until its frame has also assigned the counters, the state and the gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.bytecode_transformation import create_call_function, create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph

from lowtide.capture.patches.intercept import Reach, intercepts
from lowtide.capture.patches.rerun import has_graph
from lowtide.execute.signals import release_signals

# The user's handler runs inside it, and must not be compiled.
release = torch.compiler.disable(release_signals)


@intercepts(OutputGraph, "compile_subgraph", Reach.BACKWARD)
def _releasing_at_the_end(finish: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    result = finish(output, *args, **kwargs)
    if has_graph(output):
        codegen = PyCodegen(output.root_tx)
        codegen.add_push_null(lambda: codegen.load_import_from(__name__, "release"))
        codegen.extend_output([*create_call_function(0, False), create_instruction("POP_TOP")])
        output.add_output_instructions(codegen.get_instructions())
    return result
