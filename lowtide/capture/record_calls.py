"""The ATen calls that a function makes, as an FX graph, for code that Dynamo cannot read.

`make_fx` does nearly this, but it forgets `no_grad`, and it fakes the small tensors that TorchScript fills
through a pointer or does its shape arithmetic in. Here those stay real and end as constants.

If the function reads a tensor's value, that value is computed from the real inputs, and the trace follows it.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from lowtide.capture.script_paths import ALWAYS, Check, expect
from lowtide.compat.autograd import without_autocast
from lowtide.compat.dispatch import OpOverload, TorchDispatchMode, named_arguments, tree_leaves, tree_map
from lowtide.compat.dynamo_graphs import storage_of
from lowtide.compat.schemas import traits_of
from lowtide.compat.torchscript import COMPARE, FakeTensorMode
from lowtide.graph.ops import Family, info_of
from lowtide.runtime.slices import reachable

aten = torch.ops.aten

# A loop that reads a tensor in each round has a path for each count of rounds.
MOST_READS = 128


class UntraceableError(Exception):
    """The calls depend on more than shapes, or have an effect that a graph would lose."""


@dataclass(frozen=True)
class Recorded:
    """The graph, or else the error that ended the trace. Either holds for the calls that pass `check`."""

    outcome: fx.GraphModule | Exception
    check: Check


def record_calls(
    function: Callable[[list[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor], unsteady: int | None
) -> Recorded:
    """Trace `function` on tensors shaped like `inputs`, without changing or drawing anything.

    `unsteady` is the number of a read whose value is known to keep changing.
    """
    recorder = _Recorder(inputs, unsteady)
    try:
        with recorder:
            outputs = function(recorder.fakes)
    except Exception as error:  # TorchScript's interpreter turns every exception into a RuntimeError
        if not recorder.obstacle:
            return Recorded(error, recorder.check())
        obstacle = UntraceableError(recorder.obstacle)
        obstacle.__cause__ = error
        return Recorded(obstacle, recorder.check())
    recorder.follow_grad_mode()
    recorder.graph.output([recorder.operand(output) for output in outputs])
    check = recorder.check()
    for read in recorder.reads:
        recorder.graph.erase_node(read)
    return Recorded(fx.GraphModule(recorder.constants, recorder.graph), check)


@torch.compiler.disable
def between_graphs(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """For fused recurrent layers, which save a workspace for backward only when autograd itself calls them."""
    return op(*args, **kwargs)


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor], unsteady: int | None) -> None:
        super().__init__()
        self._inputs, self._unsteady = inputs, unsteady
        self.graph, self.constants = fx.Graph(), nn.Module()
        self.obstacle: str | None = None
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._nodes: dict[int, tuple[fx.Node, Tensor]] = {}  # holding the tensor keeps its id from being reused
        self._grad_enabled = torch.is_grad_enabled()
        self.fakes = list(map(self._add_input, inputs))
        self.reads: list[fx.Node] = []  # calls of `expect`
        self._writes: dict[int, list[fx.Node]] = defaultdict(list)  # by storage
        self._after: dict[fx.Node, list[fx.Node]] = {}  # the writes and draws that each call must follow
        self._draws: dict[fx.Node, torch.device] = {}

    def _add_input(self, tensor: Tensor) -> Tensor:
        with self._fake_mode:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
            if tensor.requires_grad:
                fake = fake.requires_grad_() if tensor.is_leaf else fake.requires_grad_().clone()
        self._bind(fake, self.graph.placeholder(f"input_{len(self._nodes)}"))
        return fake

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors((args, kwargs))
        if op.namespace == "prim" or self._is_constant(op, tensors):
            return op(*args, **kwargs)
        if traits_of(op).aliases_first and not self._is_traced(args[0]):
            raise self._stopped_by(f"{op} writes to a constant, or to a tensor from torch.empty or torch.tensor")
        if op is COMPARE or (torch.Tag.data_dependent_output in op.tags and op.namespace == "aten"):
            return self._read(op, args, kwargs)
        try:
            with self._fake_mode:
                result = op(*args, **kwargs)
        except RuntimeError:
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
                raise self._stopped_by(f"a shape depends on a tensor's values ({op})") from None
            raise
        if traits_of(op).written or _tensors(result):
            self.follow_grad_mode()
            is_recurrent = info_of(op).family is Family.RECURRENT
            node = self._call(between_graphs, (op, *args), kwargs) if is_recurrent else self._call(op, args, kwargs)
            self._note_effects(node, op, named_arguments(op, args, kwargs), result)
            self._bind(result, node)
        return result

    def _call(self, target: Any, args: Any, kwargs: Any) -> fx.Node:
        node = self.graph.call_function(target, *tree_map(self.operand, (args, kwargs)))
        self._after[node] = [write for each in _tensors((args, kwargs)) for write in self._writes[storage_of(each)]]
        return node

    def _note_effects(self, node: fx.Node, op: OpOverload, named: dict[str, Any], result: Any) -> None:
        # A norm's schema does not say that it writes to its averages.
        names = [*(name for _, name in traits_of(op).written), "running_mean", "running_var"]
        for tensor in _tensors([named.get(name) for name in names]):
            self._writes[storage_of(tensor)].append(node)
        if traits_of(op).random:
            self._after[node] += list(self._draws)[-1:]
            self._draws[node] = _tensors(result)[0].device

    def _read(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        index = len(self.reads)
        if index == self._unsteady:
            raise self._stopped_by("it computes with a number that it reads from a tensor, and that keeps changing")
        if index == MOST_READS:
            raise self._stopped_by(f"it reads over {MOST_READS} values from tensors")
        read = self._call(expect, (index, None, op, *args), kwargs)
        if culprit := next((node for node in self._needed_by([read]) if traits_of(node.target).ordered), None):
            raise self._stopped_by(f"its path depends on the result of {culprit.target}, which may not run twice")
        memories = [storage_of(tensor) for tensor in self._inputs]
        if any(memories.count(memories[at]) > 1 for at in self._written_by(set(self._after))):
            raise self._stopped_by("it writes to tensors that share their memory, and then reads a tensor's value")
        with without_autocast():
            departure = self._check_of([read]).departure(self._inputs)
        assert departure
        read.update_arg(1, repr(departure[1]))
        self.reads.append(read)
        return departure[1]

    def check(self) -> Check:
        return self._check_of(self.reads) if self.reads else ALWAYS

    def _check_of(self, reads: Sequence[fx.Node]) -> Check:
        needed, graph, copies = self._needed_by(reads), fx.Graph(), dict[fx.Node, fx.Node]()
        for node in self.graph.nodes:
            if node in needed or node.op == "placeholder":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(None)
        inputs = zip(self.graph.find_nodes(op="placeholder"), self.fakes, strict=True)
        return Check(
            fx.GraphModule(self.constants, graph).forward,
            tuple(str(read.args[1]) for read in reads),
            self._written_by(needed),
            {device for node, device in self._draws.items() if node in needed},
            reads_weights=any(node in needed and fake.requires_grad for node, fake in inputs),
        )

    def _needed_by(self, nodes: Sequence[fx.Node]) -> set[fx.Node]:
        return reachable(nodes, lambda node: [*node.all_input_nodes, *self._after.get(node, ())])

    def _written_by(self, nodes: set[fx.Node]) -> set[int]:
        """The positions of inputs."""
        return {at for at, fake in enumerate(self.fakes) if not nodes.isdisjoint(self._writes[storage_of(fake)])}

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


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]
