"""Traces a graph jointly, and each of its repeated runs only once."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import fx

from lowtide.capture.layers.boxes import Box, with_boxes
from lowtide.capture.layers.groups import equal_runs
from lowtide.capture.layers.templates import template_of
from lowtide.capture.layers.writing import written_out
from lowtide.compat.aot import DYNAMO_SIGNALS, Prepared, Traced

_log = logging.getLogger("lowtide.capture")
# Each try leaves out the runs that did not fit in the one before, such as the last layer.
_TRIES = 3


@dataclass(frozen=True)
class Outline:
    """A joint graph with a box for each repeated run of the `captured` graph."""

    traced: Traced
    boxes: Sequence[Box]
    captured: fx.GraphModule

    def written_out(self, change: Callable[[fx.GraphModule], fx.GraphModule]) -> fx.GraphModule:
        """The graph without boxes. `change` is first applied to it and to each template, and may work in place."""
        templates = {each: each.changed(change) for each in dict.fromkeys(box.template for box in self.boxes)}
        outer = change(self.traced.module)
        return written_out(outer, self.boxes, templates, self.captured) if self.boxes else outer


@contextmanager
def traced_by_layers(prepared: Prepared, decompositions: Mapping[Any, Any], *, once: bool) -> Iterator[Outline]:
    """Written out, it is what `prepared.traced_jointly` gives, but for the order of adding a tensor's gradients."""
    with ExitStack() as stack:
        try:
            outline = _with_boxes(prepared, decompositions, stack) if once else None
        except DYNAMO_SIGNALS:
            raise
        except Exception:  # if the fault is the graph's own, the whole trace meets it too
            _log.info("every layer is traced, since tracing one by itself failed", exc_info=True)
            outline = None
        yield outline or Outline(stack.enter_context(prepared.traced_jointly(decompositions)), (), prepared.module)


def _with_boxes(prepared: Prepared, decompositions: Mapping[Any, Any], kept: ExitStack) -> Outline | None:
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
                _log.info("%d layers share %d traces", len(boxes), len({each.template for each in boxes}))
                kept.push(stack.pop_all())
                return Outline(traced, boxes, prepared.module)
    return None
