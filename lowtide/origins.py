"""The user's line and module for each traced node."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from torch import fx

from lowtide.graph.ir import Origin

_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+), in [^\n]*(?:\n +(?! |File ")(?P<code>[^\n]*))?')
_TORCH, _OURS = (os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("torch", "lowtide"))
_PATH_NOISE = re.compile(r"^[LG]\['\w+'\]\.?|__self__\.?|__closure__\[\d+\]\.cell_contents\.?|_modules\['|'\]")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.number}"


def users_line() -> Line | None:
    """The innermost line of the user's code that is running."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_the_users(frame.f_code.co_filename):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno) if frame else None


def caller_at(line: Line | None) -> Callable[..., Any]:
    """A function that makes a call from the user's line, so that reports name that line."""
    code = (lambda op, /, *args, **kwargs: op(*args, **kwargs)).__code__
    return FunctionType(code.replace(co_filename=line.file, co_firstlineno=line.number) if line else code, globals())


def line_of(node: fx.Node) -> Line | None:
    frames = [frame for frame in _FRAME.finditer(node.meta.get("stack_trace") or "") if is_the_users(frame["file"])]
    return Line(frames[-1]["file"], int(frames[-1]["line"])) if frames else None


def origin_of(node: fx.Node) -> Origin:
    """A backward node has the origin of the forward call that it differentiates."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next(reversed(stack.values()))[0] if stack else ""
    backward = node.meta.get("partitioner_tag") == "is_backward" or bool(node.meta.get("autograd_backward"))
    return _origin(node.meta.get("stack_trace") or "", path, backward)


@lru_cache(maxsize=4096)
def _origin(stack_trace: str, module_path: str, backward: bool) -> Origin:
    module = _PATH_NOISE.sub("", module_path.replace("__dict__['_modules']", "_modules"))
    frames = list(_FRAME.finditer(stack_trace))
    frames = [frame for frame in frames if is_the_users(frame["file"])] or frames
    if not frames:
        return Origin(module=module, backward=backward)
    frame = frames[-1]
    return Origin(f"{short_path(frame['file'])}:{frame['line']}", (frame["code"] or "").strip(), module, backward)


def is_the_users(file: str) -> bool:
    """Whether `file` is the user's code, not torch's or lowtide's. The demo counts as the user's."""
    return not file.startswith(("<lowtide", "<frozen", "<eval_with_key", _TORCH, _OURS)) or file.startswith(
        f"{_OURS}demo{os.sep}"
    )


def short_path(file: str) -> str:
    if file.startswith("<eval_with_key>"):  # FX numbers its code, and the number differs between processes
        return "<fx>"
    return file.rpartition(f"site-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
