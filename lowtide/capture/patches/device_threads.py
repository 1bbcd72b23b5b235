"""Code that Dynamo meets during a GPU's backward, such as a checkpoint's, compiles under the user's settings."""

from __future__ import annotations

from typing import Any

from torch._dynamo.convert_frame import CatchErrorsWrapper

from lowtide.capture.patches import settings  # noqa: F401  (its wrapper must be inside this one)
from lowtide.capture.patches.intercept import Reach, intercepts
from lowtide.compat.threads import with_callers_settings


@intercepts(CatchErrorsWrapper, "__call__", Reach.BACKWARD)
@with_callers_settings
def _convert(convert: Any, *args: Any, **kwargs: Any) -> Any:
    return convert(*args, **kwargs)
