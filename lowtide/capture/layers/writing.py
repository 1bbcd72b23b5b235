"""Replaces the boxes in a joint graph with copies of their templates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter, getitem
from typing import Any

from torch import fx

from lowtide.capture.layers.boxes import LAYER, Box
from lowtide.capture.layers.templates import Template
from lowtide.compat.provenance import in_another_call

_STACKS = ("nn_module_stack", "fwd_nn_module_stack")


def written_out(
    outer: fx.GraphModule, boxes: Sequence[Box], templates: Mapping[Template, Template], captured: fx.GraphModule
) -> fx.GraphModule:
    """The result is only to be read: generating its Python would take as long as building it."""
    whole = fx.GraphModule({}, fx.Graph())
    layers = {box.number: _Layer(box, templates[box.template], whole, captured) for box in boxes}
    copies: dict[fx.Node, Any] = {}
    for node in outer.graph.nodes:
        if node.target is LAYER:
            number, is_backward, tensors, sizes = fx.map_arg(node.args, copies.__getitem__)
            copies[node] = layers[number].add([*tensors, *sizes], is_backward=is_backward)
        elif node.target is getitem and node.args[0].target is LAYER:
            copy = copies[node] = copies[node.args[0]][node.args[1]]
            if copy in layers[node.args[0].args[0]].own:  # the template's tensor would seem to be every layer's
                copy.meta["val"] = node.meta["val"]
        else:
            copies[node] = _copied(node, outer, whole, copies)
    return whole


def _copied(node: fx.Node, source: fx.GraphModule, whole: fx.GraphModule, copies: Mapping[fx.Node, Any]) -> fx.Node:
    copy = whole.graph.node_copy(node, copies.__getitem__)
    if node.op == "get_attr":
        copy.target = f"held_{copy.name}"
        setattr(whole, copy.target, attrgetter(str(node.target))(source))
    return copy


class _Layer:
    def __init__(self, box: Box, template: Template, whole: fx.GraphModule, captured: fx.GraphModule) -> None:
        self._number, self._template, self._whole = box.number, template, whole
        self._copies: dict[fx.Node, Any] = {}
        self.own: set[fx.Node] = set()
        stacks = (_module_stacks(member.run.nodes, captured) for member in (template.member, box.member))
        self._our_stacks = {tuple(theirs.values()): ours for theirs, ours in zip(*stacks, strict=True)}

    def add(self, inputs: Sequence[Any], *, is_backward: bool) -> list[fx.Node]:
        half = self._template.half(is_backward=is_backward)
        self._copies.update(zip(half.inputs, inputs, strict=True))
        for node in half.nodes:
            copy = self._copies[node] = _copied(node, self._template.module, self._whole, self._copies)
            copy.meta = in_another_call(node.meta, self._number)
            for key in _STACKS:
                if stack := node.meta.get(key):
                    copy.meta[key] = self._our_stacks.get(tuple(stack.values()), stack)
            self.own.add(copy)
        return [self._copies[node] for node in half.results]


def _module_stacks(nodes: Sequence[fx.Node], module: fx.GraphModule) -> Iterator[Any]:
    for node in nodes:
        yield node.meta.get("nn_module_stack") or {}
        if node.op == "get_attr" and isinstance(body := attrgetter(str(node.target))(module), fx.GraphModule):
            yield from _module_stacks(list(body.graph.nodes), body)
