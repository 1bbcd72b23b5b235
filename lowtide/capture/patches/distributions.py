"""`torch.distributions` goes on checking its arguments.

The first `torch.compile` switches those checks off for the whole process, because each would end a graph. Here they
become asserts in the graph. If one fails, its code runs again as written, and raises eager's `ValueError`.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from torch._dynamo.eval_frame import TorchPatcher
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable
from torch.distributions import Distribution, constraints

from lowtide.capture.checks import FROM_ASSERT
from lowtide.capture.patches.intercept import Arguments, Keywords, Reach, inline, intercepts, python_object

_FOLDER = os.path.dirname(torch.distributions.__file__)
_INIT = Distribution.__init__.__code__


def prepare_torch_for_compiling() -> None:
    """Let torch make the changes that come with its first `torch.compile`, except that one."""
    validates = Distribution._validate_args
    TorchPatcher.patch()
    Distribution.set_default_validate_args(validates)


@intercepts(InstructionTranslatorBase, "call_function", Reach.BACKWARD)
def _trace_checks(call: Any, tx: Any, callee: Any, args: Arguments, kwargs: Keywords) -> None:
    is_known = tx.f_code.co_filename.startswith(_FOLDER) and callee.is_python_constant()
    function = callee.as_python_constant() if is_known else None
    if function is constraints.is_dependent:  # Dynamo is told to skip it
        tx.push(inline(tx, _is_dependent, args, kwargs))
    elif function is getattr and tx.f_code is _INIT and isinstance(kind := python_object(args[0]), type):
        # Dynamo would give this `lazy_property` a source that breaks its later guards.
        tx.push(UserDefinedObjectVariable(getattr(kind, args[1].as_python_constant())))
    elif function is torch._is_all_true:
        valid = args[0].call_method(tx, "all", [], {})
        message = f"{FROM_ASSERT}a distribution's parameter or sample is not valid"
        tx.output.create_proxy("call_function", torch._assert_async, (valid.as_proxy(), message), {})
        tx.push(ConstantVariable.create(True))
    else:
        call(tx, callee, args, kwargs)


def _is_dependent(constraint: Any) -> bool:
    return isinstance(constraint, constraints._Dependent)
