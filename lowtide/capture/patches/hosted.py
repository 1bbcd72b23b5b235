"""Has Dynamo trace a hosted tensor as the ordinary one that it stands for. Its guards still tell the two apart."""

from __future__ import annotations

from typing import Any

from torch._dynamo.variables import VariableTracker, builder
from torch._dynamo.variables.builder import VariableBuilder

from lowtide.capture.patches.intercept import Reach, intercepts
from lowtide.hosting.tensor import Hosted


@intercepts(VariableBuilder, "_wrap", Reach.BACKWARD)
def _wrap(wrap: Any, self: Any, value: Any) -> VariableTracker:
    return self.wrap_tensor(value) if issubclass(type(value), Hosted) else wrap(self, value)


@intercepts(builder, "infer_subclass_type", Reach.BACKWARD)
def _class_of(infer: Any, value: Any) -> type | None:
    return value.kind if issubclass(type(value), Hosted) else infer(value)
