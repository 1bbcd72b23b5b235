"""Guards on two things that Dynamo relies on when it calls a module: the global hooks, and the class's `forward`."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

from lowtide.capture.patches.intercept import Reach, intercepts

_GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)


@intercepts(UnspecializedNNModuleVariable, "call_function", Reach.BACKWARD)
def _call_module(call: Any, module: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    for name in _GLOBAL_HOOKS:
        hooks = AttrSource(tx.import_source("torch.nn.modules.module"), name)
        install_guard(hooks.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    kind = type(module.value)
    if isinstance(kind.forward, FunctionType):
        owner = GlobalSource(tx.output.install_global_by_id("__lowtide", kind))  # one guard serves all its instances
        install_guard(AttrSource(owner, "forward").make_guard(GuardBuilder.ID_MATCH))
    return call(module, tx, *args, **kwargs)
