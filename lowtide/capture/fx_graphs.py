"""Reads a user's FX graph without Dynamo. It is traced again, down to ATen ops that write only to its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.traceback import preserve_node_meta

from lowtide.capture.aliases import sharing_of
from lowtide.capture.joint import read_joint
from lowtide.compat.decompositions import reduced_losses
from lowtide.compat.dispatch import tree_flatten
from lowtide.compat.fx_graphs import functionalized
from lowtide.compat.symbolic import SYMBOLIC_NUMBERS, Scope, expression_of, hints_of
from lowtide.graph.ir import Graph
from lowtide.graph.sizes import is_symbolic
from lowtide.rewrites.decompositions.labels import DECOMPOSITIONS


@dataclass(frozen=True)
class Imported:
    """`arguments` has a value, a size or a constant for each placeholder. The last inputs of `graph` are `state`."""

    graph: Graph
    arguments: list[Any]
    state: dict[str, Tensor]
    # What tracing assumed of the sizes.
    conditions: list[Any]
    # The nesting of the results, which `graph` returns flat.
    structure: Any


# `bernoulli_`, as in a traced dropout, may fill a tensor in the order of its memory. torch's functional form of it
# always fills a contiguous tensor, so a transposed one would not get eager's numbers.
_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("bernoulli_like(Tensor x, float p) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.impl("bernoulli_like", lambda x, p: torch.empty_like(x).bernoulli_(p), "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::bernoulli_like", lambda x, p: torch.empty_like(x), lib=_library)


class _Interpreter(fx.Interpreter):
    """An interpreter, unlike the module's own code, hands each node's source line on to the tracer."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten.bernoulli_.float and not kwargs and not args[0].is_contiguous():
            return args[0].copy_(torch.ops.lowtide.bernoulli_like(args[0], args[1] if args[1:] else 0.5))
        return super().call_function(target, args, kwargs)


class _Interpreted(nn.Module):
    """A module, so that `functional_call` can replace the state with fake tensors."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: Any) -> Any:
        interpreter = _Interpreter(self.module)
        interpreter.extra_traceback = False
        return interpreter.run(*arguments, enable_io_processing=False)


def imported(module: fx.GraphModule, inputs: Sequence[Any] | None) -> Imported:
    """`inputs` are examples for the placeholders. Without them, those that the graph was traced with are used."""
    examples = _examples(module, inputs)
    runner = _Interpreted(module)
    state: dict[str, Tensor] = dict((*runner.named_parameters(), *runner.named_buffers()))
    scope = Scope(hints_of([*examples, *state.values()]))
    fakes = [_fake(example, scope) for example in (*examples, *state.values())]
    varying = [index for index, fake in enumerate(fakes) if isinstance(fake, (Tensor, torch.SymInt))]
    structures = []

    def run(*given: Any) -> list[Any]:
        flat = list((dict(enumerate(fakes)) | dict(zip(varying, given, strict=True))).values())
        held = dict(zip(state, flat[len(examples) :], strict=True))
        results, structure = tree_flatten(torch.func.functional_call(runner, held, tuple(flat[: len(examples)])))
        structures.append(structure)
        return results

    with preserve_node_meta():
        decompositions = reduced_losses() | DECOMPOSITIONS
        traced = scope.trace(functionalized(run), [fakes[index] for index in varying], decompositions)
    joint = read_joint(traced, None, sharing_of(traced), None, generates=False)
    # Tracing may have found two sizes equal, or one constant.
    now = {symbol: expression_of(number) for symbol, number in scope.numbers.items()}
    sizes = {now[symbol]: size for symbol, size in scope.sizes.items() if now[symbol] in joint.symbols}
    values = dict(zip(varying, joint.graph.inputs, strict=True))
    names = [*(node.name for node in module.graph.find_nodes(op="placeholder")), *state]
    for index, value in values.items():
        value.name = names[index].removeprefix("module.")
    arguments = [
        values[at] if isinstance(x, Tensor) else expression_of(x) for at, x in enumerate(fakes[: len(examples)])
    ]
    conditions = list(filter(is_symbolic, (condition.xreplace(now) for condition in scope.conditions())))
    state = {name.removeprefix("module."): tensor for name, tensor in state.items()}
    return Imported(joint.graph.but(sizes=sizes), arguments, state, conditions, structures[0])


def _examples(module: fx.GraphModule, inputs: Sequence[Any] | None) -> list[Any]:
    placeholders = module.graph.find_nodes(op="placeholder")
    if inputs is not None:
        if not isinstance(inputs, (tuple, list)):
            raise TypeError(f"inputs is a tuple of the graph's arguments, not a {type(inputs).__name__}")
        flat = list(module.graph.process_inputs(*inputs))
        flat += [node.args[0] for node in placeholders[len(flat) :] if node.args]  # defaults
        if len(flat) != len(placeholders):
            raise TypeError(f"the graph takes {len(placeholders)} inputs, but {len(inputs)} were given")
        return flat
    examples = [node.meta.get("val", node.meta.get("example_value")) for node in placeholders]
    for node in (node for node, x in zip(placeholders, examples, strict=True) if x is None and node.users):
        raise ValueError(f"the graph does not record the type of {node.target}: pass inputs=(...), with examples")
    return examples


def _fake(example: Any, scope: Scope) -> Any:
    if isinstance(example, Tensor):
        shape, stride = (list(map(expression_of, sizes)) for sizes in (example.shape, example.stride()))
        return scope.tensor(shape, stride, example.dtype, example.device)
    if isinstance(example, (list, tuple, dict)):
        raise TypeError(
            f"each input must be a tensor or a constant, not a {type(example).__name__}: trace it with make_fx"
        )
    return scope.number(expression_of(example)) if isinstance(example, SYMBOLIC_NUMBERS) else example
