"""In torch 2.11, `torch.compiler.is_exporting()` is true in all code that Dynamo traces. Here it answers as in eager.

Libraries take other paths for an export. transformers builds a mask that hides nothing, in a layout that no fused
attention kernel accepts, so a GPU would store every attention matrix.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable

from lowtide.capture.patches.intercept import Arguments, Keywords, Reach, intercepts


@intercepts(TorchInGraphFunctionVariable, "call_function", Reach.BACKWARD, mended_in=(2, 13))
def _answer(call: Any, function: Any, tx: Any, args: Arguments, kwargs: Keywords) -> Any:
    if function.value is torch.compiler.is_exporting:
        return ConstantVariable.create(torch.compiler.is_exporting())
    return call(function, tx, args, kwargs)
