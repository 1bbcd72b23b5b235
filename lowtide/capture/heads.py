"""Finds a head at the end of Dynamo's graph: a matmul whose wide result leaves the graph without meeting a loss.

The graph is cut there. What comes before is compiled, and the rest runs call by call, on lazy tensors.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import SymInt, Tensor, nn
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg

from lowtide.capture.scalars import Compiler
from lowtide.compat.autograd import is_differentiated_as_usual, is_in_backward
from lowtide.compat.batching import is_wrapped
from lowtide.compat.dataless import has_data
from lowtide.compat.dispatch import TorchDispatchMode, tree_leaves, tree_map
from lowtide.compat.dynamo_graphs import (
    ENTER_AUTOCAST,
    EXIT_AUTOCAST,
    SET_GRAD_ENABLED,
    copy_node,
    module_like,
    storage_of,
)
from lowtide.compat.subclass import composite_kernel
from lowtide.compat.symbolic import hint_of
from lowtide.hosting.tensor import Hosted
from lowtide.lazy import rules
from lowtide.lazy.forms import is_constant
from lowtide.lazy.memory import Record
from lowtide.lazy.programs import RECORDED, Site
from lowtide.lazy.recorder import graph_line, memory_of
from lowtide.lazy.starts import is_product, is_worth_recording, recorded_head
from lowtide.lazy.tensor import as_users_call
from lowtide.lazy.unseen import Followed, following
from lowtide.options import Options
from lowtide.origins import line_of, origin_of
from lowtide.policy import policy
from lowtide.remarks import Rewrite, note_rewrite
from lowtide.runtime.steps import note_weights


def compile_before_head(
    module: GraphModule, inputs: Sequence[Any], options: Options, compiler: Compiler
) -> Callable[..., Any]:
    """Give `compiler` the graph up to its head, or all of it if it has none. The result has the whole's signature."""
    nodes = list(module.graph.nodes)
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    if not options.allows(RECORDED) or not all(map(has_data, tensors)) or not (heads := _heads(nodes, inputs)):
        return compiler(module, list(inputs))
    start = nodes.index(heads[0])
    before, after = nodes[:start], nodes[start:]
    crossing = [
        node for node in _crossing(before, after) if node.op != "placeholder" and node.target is not ENTER_AUTOCAST
    ]
    run = compiler(module_like(module, _graph_of(before, after, crossing)), list(inputs)) if _computes(before) else None
    site = Site(RECORDED, options, origin_of(heads[0]).source)
    rest = _rest_of(nodes, after, crossing, heads)
    return partial(_run, run, rest, site)


def _heads(nodes: list[Node], inputs: Sequence[Any]) -> list[Node]:
    """The earliest call that the graph can be cut at, and the heads after it."""
    placeholders = [node for node in nodes if node.op == "placeholder"]
    weights = {node for node, given in zip(placeholders, inputs, strict=True) if isinstance(given, nn.Parameter)}
    # A table of positions is wide too, but it comes from vectors and integers alone, and layers read it.
    features = weights | {node for node in placeholders if _is_matrix(_value(node))}
    for node in nodes:
        features |= set() if features.isdisjoint(node.all_input_nodes) else {node}
        sources = [each for each in node.all_input_nodes if isinstance(_value(each), Tensor)]
        weights |= {node} if sources and weights.issuperset(sources) else set()
    last = takewhile(lambda node: not _is_in_a_transform(node), reversed(nodes[-policy().calls_after_head - 2 :]))
    candidates = [node for node in last if node in features and _is_head(node, weights)][::-1]
    for at, first in enumerate(candidates):
        start = nodes.index(first)
        if _only_returns(nodes[start:], candidates[at:]) and all(
            map(_can_cross, _crossing(nodes[:start], nodes[start:]))
        ):
            return candidates[at:]
    return []


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and (value.ndim > 1 or value.requires_grad)


def _is_in_a_transform(node: Node) -> bool:
    """A graph cannot be cut inside `vmap` or `grad`."""
    return any(is_wrapped(_value(each)) for each in (node, *node.all_input_nodes))


def _is_head(node: Node, weights: Collection[Node]) -> bool:
    result, operands = _value(node), {each: _value(each) for each in node.all_input_nodes}
    operands = {each: value for each, value in operands.items() if isinstance(value, Tensor)}
    computed = [value for each, value in operands.items() if each not in weights]
    if not node.op.startswith("call") or not isinstance(result, Tensor) or not result.is_floating_point():
        return False
    if not any(value.is_floating_point() for value in computed) or storage_of(result) in map(
        storage_of, operands.values()
    ):
        return False
    is_widening = _elements(result) > policy().head_widening * max(map(_elements, computed))
    # Sizes that change are judged again at each call.
    copied = sum(_elements(value) for each, value in operands.items() if each in weights)
    nbytes = result.numel() * result.itemsize  # `nbytes` raises for a symbolic stride
    is_worth = not isinstance(nbytes, int) or is_worth_recording(nbytes, copied * result.itemsize)
    return is_widening and is_worth and any(map(is_product, _recordable_ops(node) or ()))


def _recordable_ops(node: Node) -> list[Any] | None:
    """The ATen ops that `node` calls, found on its fake tensors. None if one of them could not be in a record."""

    def example(source: Node) -> Any:
        value = _value(source)  # under autocast the operands' types may differ, so all become one
        return value.detach().float() if isinstance(value, Tensor) and value.is_floating_point() else value

    try:
        with _value(node).fake_mode, torch.no_grad():
            args, kwargs = map_arg((node.args, node.kwargs), example)
            with _OnlyRecordable() as seen:
                getattr(Interpreter(nn.Module(), graph=Graph()), node.op)(node.target, args, kwargs)
    except Exception:
        return None
    return seen.ops


class _OnlyRecordable(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kernel := composite_kernel(func):
            with self:
                return kernel(*args, **kwargs or {})
        is_recordable = rules.is_view(func) or rules.can_wait(func) or is_constant(func) or is_product(func)
        if not (func.namespace == "prim" or is_recordable):
            raise rules.Unrecordable(func)
        self.ops.append(func)
        return func(*args, **kwargs or {})


def _only_returns(after: Sequence[Node], heads: Sequence[Node]) -> bool:
    """Whether the heads' results stay wide and lazy until they are returned, and all else that follows is light.

    Another wide tensor is light if it can be recorded too, as the scores of copied words can.
    """
    wide, made, narrow = set(heads), set[Node](), _narrow(heads)
    for node in after[:-1]:
        value = _value(node)
        if node in heads or value is None or isinstance(value, (SymInt, torch.Size, int)):
            continue
        if not isinstance(value, Tensor):
            return False
        is_wide, reads_a_head = _elements(value) > narrow, not wide.isdisjoint(node.all_input_nodes)
        if not is_wide:
            if reads_a_head or not made.isdisjoint(node.all_input_nodes):
                return False
            continue
        if (ops := _recordable_ops(node)) is None or any(map(is_product, ops)):
            return False
        (wide if reads_a_head else made).add(node)
    returned = set(after[-1].all_input_nodes)
    return not wide.isdisjoint(returned) and made.isdisjoint(returned)


def _narrow(heads: Sequence[Node]) -> float:
    return min(_elements(_value(head)) for head in heads) / policy().head_widening


def _crossing(before: Sequence[Node], after: Sequence[Node]) -> list[Node]:
    read = {source for node in after for source in node.all_input_nodes}
    return [node for node in before if node in read]


def _can_cross(node: Node) -> bool:
    return node.op == "placeholder" or node.target is ENTER_AUTOCAST or isinstance(_value(node), (Tensor, SymInt))


def _computes(nodes: Sequence[Node]) -> bool:
    return any(node.op != "placeholder" for node in nodes)


def _graph_of(before: Sequence[Node], after: Sequence[Node], crossing: Sequence[Node]) -> Graph:
    graph, copies = Graph(), dict[Node, Node]()
    for node in [*before, *(node for node in after if node.target is EXIT_AUTOCAST and node.args[0] in before)]:
        copies[node] = copy_node(graph, node, copies.__getitem__)
    if _grad_switches(before):
        graph.call_function(SET_GRAD_ENABLED, (torch.is_grad_enabled(),))
    graph.output(tuple(copies[node] for node in crossing))
    return graph


def _grad_switches(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.target is SET_GRAD_ENABLED]


def _rest_of(
    nodes: Sequence[Node], after: Sequence[Node], crossing: Sequence[Node], heads: Sequence[Node]
) -> GraphModule:
    """It takes the whole graph's inputs, and then the first part's results."""
    graph = Graph()
    given = [*(node for node in nodes if node.op == "placeholder"), *crossing]
    copies = {node: graph.placeholder(node.name) for node in given}
    contexts = [node for node in _crossing(nodes[: -len(after)], after) if node.target is ENTER_AUTOCAST]
    private = _private(given, after, heads)
    for node in [*contexts, *_grad_switches(nodes[: -len(after)])[-1:], *after]:
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        copy.type, copy.meta = None, {"line": line_of(node), "is_head": node in heads}
        copy.meta["is_wide"] = isinstance(_value(node), Tensor) and _elements(_value(node)) > _narrow(heads)
        copy.meta["private"] = [copies[source] for source in node.all_input_nodes if source in private]
    return GraphModule(nn.Module(), graph)


def _private(given: Sequence[Node], after: Sequence[Node], heads: Sequence[Node]) -> set[Node]:
    """The first part's results whose memory only the heads see, so that a record need not copy them."""
    tensors = [node for node in given if isinstance(_value(node), Tensor)]
    others = {source for node in after if node not in heads for source in node.all_input_nodes}
    seen = {storage_of(_value(node)) for node in tensors if node.op == "placeholder" or node in others}
    return {node for node in tensors if storage_of(_value(node)) not in seen}


def _run(compiled: Callable[..., Any] | None, rest: GraphModule, site: Site, *args: Any) -> Any:
    return _Recorder(rest, site).run(*args, *(compiled(*args) if compiled else ()), enable_io_processing=False)


class _Recorder(Interpreter):
    def __init__(self, module: GraphModule, site: Site) -> None:
        super().__init__(module)
        self.site, self.extra_traceback = site, False
        self.records: list[Record] = []

    def run_node(self, node: Node) -> Any:
        token = graph_line.set(node.meta.get("line"))
        try:
            if node.meta.get("is_head"):
                return self._run_head(node)
            if not (self.records and node.meta.get("is_wide")):
                return super().run_node(node)
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            with following(Followed(self.records, sys._getframe())):
                return as_users_call(partial(self._call, node), args, kwargs)
        finally:
            graph_line.reset(token)

    def _call(self, node: Node, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, node.op)(node.target, args, kwargs)

    def _run_head(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        fetched = {id(x): x.clone() for x in tree_leaves((args, kwargs)) if isinstance(x, Hosted)}
        args, kwargs = tree_map(lambda x: fetched.get(id(x), x), (args, kwargs))
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        head = partial(self._call, node)
        is_plain = all(type(operand) in (Tensor, nn.Parameter) for operand in operands)
        if not is_plain or is_in_backward() or not is_differentiated_as_usual():
            return head(*args, **kwargs)
        private = [*(self.env[each] for each in node.meta["private"]), *fetched.values()]
        result = recorded_head(self.site, head, args, kwargs, private)
        if memory := memory_of(result):
            self.records += memory.records
            detail = f"the output {list(result.shape)} records what is done to it, and the record is compiled"
            note_weights(operands)
            note_rewrite(Rewrite(RECORDED, detail, self.site.source))
        return result


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _elements(tensor: Tensor) -> int:
    return hint_of(tensor.numel())
