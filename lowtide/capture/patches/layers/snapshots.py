"""All that a layer's call can see or change in Dynamo's state, other than the layer itself."""

from __future__ import annotations

from typing import Any

from torch import fx
from torch._dynamo.variables import (
    ConstantVariable,
    LazyVariableTracker,
    LocalGeneratorObjectVariable,
    SymNodeVariable,
    TensorVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from lowtide.capture.layers.runs import kind_of
from lowtide.capture.patches.deferred import count_deferred
from lowtide.capture.patches.intercept import callers
from lowtide.compat.dynamo_graphs import example_of, storage_of

_ATOMS = (type(None), bool, int, float, str)
_BOOKKEEPING = {"source", "source_location", "mutation_type", "original_items", "should_reconstruct_all"}


class Snapshot:
    """Calls with an equal `state` differ only in `variables`: the tensors and sizes that the graph has computed."""

    def __init__(self, tx: Any, arguments: Any) -> None:
        output, self._effects = tx.output, tx.output.side_effects
        self.variables: list[Any] = []
        self._seen: dict[int, int] = {}
        self._storages: dict[int, int] = {}
        changed = [each for each in self._effects.id_to_variable.values() if self._is_changed_from_outside(each)]
        modes = list(tx.symbolic_torch_function_state.mode_stack)
        # Work that Dynamo does before or after the graph, which a copy of the nodes would leave out.
        tables = self._effects.tensor_hooks, self._effects.save_for_backward, output.backward_state
        pending = count_deferred(output), *map(len, (*tables, output.pregraph_bytecode, output.root_tx.debug_locals))
        place = [(frame.f_code, frame.lineno) for frame in callers(tx)]
        self.state = place, pending, self._described([arguments, changed, modes])
        self.nodes: list[fx.Node] = [each.as_proxy().node for each in self.variables]

    def _is_changed_from_outside(self, variable: Any) -> bool:
        is_older = isinstance(variable.mutation_type, (AttributeMutationExisting, ValueMutationExisting))
        return is_older and self._effects.is_modified(variable)

    def _described(self, item: Any) -> Any:
        if isinstance(item, VariableTracker):
            return self._variable(item.unwrap())
        if isinstance(item, (list, tuple)):
            return tuple(map(self._described, item))
        if isinstance(item, dict):  # Dynamo wraps the keys of a traced dict
            return self._described([(getattr(key, "vt", key), value) for key, value in item.items()])
        return repr(item) if isinstance(item, _ATOMS) else id(item)

    def _variable(self, variable: Any) -> Any:
        if issubclass(type(variable), LazyVariableTracker):
            return variable.source or id(variable)
        if type(variable) is ConstantVariable:
            return type(variable.value), repr(variable.value)
        if id(variable) in self._seen:
            return "again", self._seen[id(variable)]
        self._seen[id(variable)] = len(self._seen)
        attributes = self._described(self._effects.store_attr_mutations.get(variable, {}))
        if type(variable) in (TensorVariable, SymNodeVariable):
            return self._computed(variable), attributes
        if variable.source is not None and not self._is_changed_from_outside(variable):
            return variable.source
        if isinstance(variable, LocalGeneratorObjectVariable):  # its state is a suspended frame
            return object()
        fields = {name: value for name, value in vars(variable).items() if name not in _BOOKKEEPING}
        return type(variable), variable.source, self._described(fields), attributes

    def _computed(self, variable: Any) -> Any:
        """An input of the graph stands only for itself, since the layer could reach it by another way too."""
        example = example_of(node := variable.as_proxy().node)
        if node.op == "placeholder":
            return node, kind_of(example)
        same_node = next((at for at, each in enumerate(self.variables) if each.as_proxy().node is node), None)
        self.variables.append(variable)
        if type(variable) is SymNodeVariable:
            return kind_of(example), same_node
        storage = self._storages.setdefault(storage_of(example), len(self._storages))
        return kind_of(example), same_node, storage, example.is_leaf, variable.class_type
