"""Traces a graph jointly, and each of its repeated runs only once."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

from torch import fx

from lowtide.capture.layers.boxes import LAYER, Box, with_boxes
from lowtide.capture.layers.groups import equal_runs
from lowtide.capture.layers.templates import template_of
from lowtide.compat.aot import DYNAMO_SIGNALS, Prepared, Traced
from lowtide.compat.provenance import copy_forward_origins, in_another_call

_log = logging.getLogger("lowtide.capture")
# Each try leaves out the runs that did not fit in the one before, such as the last layer.
_TRIES = 3
_STACKS = ("nn_module_stack", "fwd_nn_module_stack")


@contextmanager
def traced_by_layers(prepared: Prepared, decompositions: Mapping[Any, Any]) -> Iterator[Traced]:
    """The same as `prepared.traced_jointly`, except for the order in which a shared tensor's gradients are added."""
    with ExitStack() as stack:
        try:
            traced = _from_templates(prepared, decompositions, stack)
        except DYNAMO_SIGNALS:
            raise
        except Exception:  # if the fault is the graph's own, the whole trace meets it too
            _log.info("every layer is traced, since tracing one by itself failed", exc_info=True)
            traced = None
        yield traced or stack.enter_context(prepared.traced_jointly(decompositions))


def _from_templates(prepared: Prepared, decompositions: Mapping[Any, Any], kept: ExitStack) -> Traced | None:
    boxes: list[Box] = []
    for members in equal_runs(prepared.module) if not prepared.lifted else ():
        if template := template_of(members[0], prepared, decompositions):
            boxes += (Box(member, template) for member in members)
    for _ in range(_TRIES):
        if not (boxes := [each for each in boxes if each.fits]):
            break
        with ExitStack() as stack:
            outer = Prepared(with_boxes(prepared.module, boxes), prepared.inputs)
            traced = stack.enter_context(outer.traced_jointly(decompositions))
            if all(each.fits for each in boxes):
                _write_out(traced.module, boxes, prepared.module)
                _log.info("%d layers share %d traces", len(boxes), len({each.template for each in boxes}))
                kept.push(stack.pop_all())
                return traced
    return None


def _write_out(joint: fx.GraphModule, boxes: Sequence[Box], captured: fx.GraphModule) -> None:
    copy_forward_origins(joint)
    layers = {each.number: _Copy(each, joint, captured) for each in boxes}
    for call in joint.graph.find_nodes(op="call_function", target=LAYER):
        number, is_backward, tensors, sizes = call.args
        with joint.graph.inserting_before(call):
            results = layers[number].add([*tensors, *sizes], is_backward=is_backward)
        for item in list(call.users):
            result = results[item.args[1]]
            if result in layers[number].own:  # the template's tensor would seem to share its memory with other layers'
                result.meta["val"] = item.meta["val"]
            item.replace_all_uses_with(result)
            joint.graph.erase_node(item)
        joint.graph.erase_node(call)
    joint.recompile()


class _Copy:
    """A template's nodes, as those of one layer in the `joint` graph."""

    def __init__(self, box: Box, joint: fx.GraphModule, captured: fx.GraphModule) -> None:
        self._box, self._joint = box, joint
        self._copies: dict[fx.Node, Any] = {}
        self.own: set[fx.Node] = set()
        runs = box.template.member.run, box.member.run
        self._renamed = _module_names(*(list(_stacks(run.nodes, captured)) for run in runs))

    def add(self, inputs: Sequence[Any], *, is_backward: bool) -> list[fx.Node]:
        half, number = self._box.half(is_backward=is_backward), self._box.number
        self._copies.update(zip(half.inputs, inputs, strict=True))
        for node in half.nodes:
            copy = self._copies[node] = self._joint.graph.node_copy(node, self._copies.__getitem__)
            stacks = {key: self._renamed(node.meta[key]) for key in _STACKS if node.meta.get(key)}
            copy.meta = in_another_call(node.meta, number) | stacks
            if node.op == "get_attr":
                copy.target = f"layer_{number}_{node.name}"
                setattr(self._joint, copy.target, attrgetter(str(node.target))(self._box.template.module))
            self.own.add(copy)
        return [self._copies[node] for node in half.results]


def _stacks(nodes: Sequence[fx.Node], module: fx.GraphModule) -> Iterator[Any]:
    for node in nodes:
        yield node.meta.get("nn_module_stack") or {}
        if node.op == "get_attr" and isinstance(body := attrgetter(str(node.target))(module), fx.GraphModule):
            yield from _stacks(list(body.graph.nodes), body)


def _module_names(old: Sequence[Any], new: Sequence[Any]) -> Callable[[Any], Any]:
    """From the modules that a node of the template is in, to those of its twin."""
    twins = {tuple(ours.values()): theirs for ours, theirs in zip(old, new, strict=True)}
    return lambda stack: twins.get(tuple(stack.values()), stack)
