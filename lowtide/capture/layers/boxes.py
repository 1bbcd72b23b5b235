"""While the graph around it is traced, each run is a closed box: one op in forward and one in backward."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx

from lowtide.capture.layers.groups import Member
from lowtide.capture.layers.runs import layout_of
from lowtide.capture.layers.templates import Template, sizes_for
from lowtide.compat.dynamo_graphs import copy_node, module_like

_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("layer(int number, bool is_backward, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
LAYER = fx.node.has_side_effect(torch.ops.lowtide.layer.default)

_numbers = itertools.count()
_by_number: WeakValueDictionary[int, Box] = WeakValueDictionary()


@dataclass(eq=False)
class Box:
    """It no longer `fits` once it has been given tensors that its template was not traced for."""

    member: Member
    template: Template
    fits: bool = True
    number: int = field(default_factory=_numbers.__next__)

    def __post_init__(self) -> None:
        _by_number[self.number] = self

    def call(self, tensors: Sequence[Tensor], sizes: Sequence[Any], *, is_backward: bool) -> list[Tensor]:
        expected = (node.meta["val"] for node in self.template.half(is_backward=is_backward).inputs)
        self.fits &= all(layout_of(a) == layout_of(b) for a, b in zip(tensors, expected, strict=False))
        return LAYER(self.number, is_backward, list(tensors), list(sizes))


def with_boxes(module: fx.GraphModule, boxes: Sequence[Box]) -> fx.GraphModule:
    ends = {each.member.run.nodes[-1]: each for each in boxes}
    replaced = {node for each in boxes for node in each.member.run.nodes}
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        if node not in replaced:
            copies[node] = copy_node(graph, node, copies.__getitem__)
        elif box := ends.get(node):
            member = box.member
            inputs = fx.map_arg((sizes_for(member), *member.tensors), copies.__getitem__)
            call = graph.call_function(_call, (box.number, *inputs))
            call.meta = {key: node.meta[key] for key in ("stack_trace", "nn_module_stack") if key in node.meta}
            copies |= {x: graph.call_function(operator.getitem, (call, at)) for at, x in enumerate(member.outputs)}
    return module_like(module, graph)


def _call(number: int, sizes: Sequence[Any], *tensors: Tensor) -> Any:
    box = _by_number[number]
    box.fits &= [each.requires_grad for each in tensors] == box.template.requires_grad
    if not box.template.with_tangent:
        return box.call([each.detach() for each in tensors], sizes, is_backward=False)
    with torch.enable_grad():  # the run may switch gradients on by itself
        return _Layer.apply(box, sizes, *tensors)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: Box, sizes: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, trained = box.call(tensors, sizes, is_backward=False), box.template.with_tangent
        ctx.box = box
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(output for at, output in enumerate(outputs) if at not in trained))
        ctx.save_for_backward(*tensors, *outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        box, template = ctx.box, ctx.box.template
        tangents, gradients = [given[at] for at in template.with_tangent], {}
        box.fits &= _is_unchanged(ctx) and all(each is not None for each in tangents)
        if all(each is not None for each in tangents):
            gradients = dict(zip(template.with_gradient, box.call(tangents, (), is_backward=True), strict=True))
        return None, None, *map(gradients.get, range(len(template.requires_grad)))


def _is_unchanged(ctx: Any) -> bool:
    """Only a trace of the run itself can tell whether eager minds a later write to one of its tensors."""
    try:
        return bool(ctx.saved_tensors)
    except RuntimeError:
        return False


@torch.library.register_fake("lowtide::layer", lib=_library)
def _results(number: int, is_backward: bool, tensors: list[Tensor], sizes: list[Any]) -> list[Tensor]:
    examples = (node.meta["val"] for node in _by_number[number].template.half(is_backward=is_backward).results)
    made = ((torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device), x) for x in examples)
    return [new.as_strided(x.shape, x.stride(), x.storage_offset()) for new, x in made]
