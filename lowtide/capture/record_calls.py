"""The ATen calls that a function makes, as an FX graph, for code that Dynamo cannot read.

`make_fx` does nearly this, but it forgets `no_grad`, and it fakes the small tensors that TorchScript fills
through a pointer or does its shape arithmetic in. Here those stay real and end as constants.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from lowtide.compat.dispatch import OpOverload, TorchDispatchMode, tree_leaves, tree_map
from lowtide.compat.schemas import traits_of
from lowtide.compat.torchscript import FakeTensorMode
from lowtide.graph.ops import Family, info_of

aten = torch.ops.aten


class UntraceableError(Exception):
    """The calls depend on more than shapes, or have an effect that a graph would lose."""


def record_calls(function: Callable[[list[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Trace `function` on tensors shaped like `inputs`, without computing or drawing anything."""
    recorder = _Recorder()
    fakes = [recorder.add_input(tensor) for tensor in inputs]
    try:
        with recorder:
            outputs = function(fakes)
    except RuntimeError as error:  # TorchScript's interpreter turns every exception into one
        if recorder.obstacle:
            raise UntraceableError(recorder.obstacle) from error
        raise
    recorder.follow_grad_mode()
    recorder.graph.output([recorder.operand(output) for output in outputs])
    return fx.GraphModule(recorder.constants, recorder.graph)


@torch.compiler.disable
def between_graphs(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """For fused recurrent layers, which save a workspace for backward only when autograd itself calls them."""
    return op(*args, **kwargs)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph, self.constants = fx.Graph(), nn.Module()
        self.obstacle: str | None = None
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._nodes: dict[int, tuple[fx.Node, Tensor]] = {}  # holding the tensor keeps its id from being reused
        self._grad_enabled = torch.is_grad_enabled()

    def add_input(self, tensor: Tensor) -> Tensor:
        with self._fake_mode:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
            if tensor.requires_grad:
                fake = fake.requires_grad_() if tensor.is_leaf else fake.requires_grad_().clone()
        self._bind(fake, self.graph.placeholder(f"input_{len(self._nodes)}"))
        return fake

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if op.namespace == "prim" or self._is_constant(op, tensors):
            return op(*args, **kwargs)
        if traits_of(op).aliases_first and not self._is_traced(args[0]):
            raise self._stopped_by(f"{op} writes to a constant, or to a tensor from torch.empty or torch.tensor")
        try:
            with self._fake_mode:
                result = op(*args, **kwargs)
        except RuntimeError:
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
                raise self._stopped_by(f"control flow or a shape depends on a tensor's values ({op})") from None
            raise
        if traits_of(op).written or any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            self.follow_grad_mode()
            target, args = (between_graphs, (op, *args)) if info_of(op).family is Family.RECURRENT else (op, args)
            self._bind(result, self.graph.call_function(target, *tree_map(self.operand, (args, kwargs))))
        return result

    def _is_constant(self, op: OpOverload, tensors: list[Tensor]) -> bool:
        if not tensors:
            return op in (aten.empty.memory_format, aten.scalar_tensor.default)
        if traits_of(op).written and tensors[0].dim():  # it may be one that a traced module keeps between calls
            return False
        return not traits_of(op).random and not any(map(self._is_traced, tensors))

    def _is_traced(self, value: Any) -> bool:
        return all(id(leaf) in self._nodes for leaf in tree_leaves(value))

    def _stopped_by(self, obstacle: str) -> UntraceableError:
        self.obstacle = obstacle
        return UntraceableError(obstacle)

    def follow_grad_mode(self) -> None:
        if self._grad_enabled != torch.is_grad_enabled():
            self._grad_enabled = torch.is_grad_enabled()
            self.graph.call_function(torch.set_grad_enabled, (self._grad_enabled,))

    def operand(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if self._is_traced(value):
            return self._nodes[id(value)][0]
        name = f"constant_{len(self.graph.nodes)}"
        self.constants.register_buffer(name, value.clone())
        return self.graph.get_attr(name)

    def _bind(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[id(result)] = node, result
        elif isinstance(result, (tuple, list)):
            for index, part in enumerate(result):
                if part is not None:
                    self._bind(part, self.graph.call_function(operator.getitem, (node, index)))
