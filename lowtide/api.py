"""`lowtide.apply_passes`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, overload

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from lowtide.capture.function import compile_function
from lowtide.capture.module import CompiledForward, compile_module
from lowtide.capture.offloading import follow
from lowtide.capture.optimizer import CompiledStep, compile_optimizer
from lowtide.capture.torchscript import CompiledScriptModule, compile_script_module
from lowtide.capture.trial_steps import failure_of_small_steps
from lowtide.compat.dynamo import is_torch_compiled
from lowtide.options import MARK, Options
from lowtide.target.calibration import check_calibration
from lowtide.versions import is_untested, unrewritten

T = TypeVar("T")

_NOTHING: Any = object()


@overload
def apply_passes(target: T, /, **options: Any) -> T: ...
@overload
def apply_passes(**options: Any) -> Callable[[T], T]: ...
def apply_passes(target: Any = _NOTHING, /, **options: Any) -> Any:
    """Make `target` give the same results in less memory.

    A module or an optimizer is changed in place and returned; applying again replaces the options. A function gives a
    new function, and with options alone this is a decorator. docs/options.md describes `budget`, `executor`,
    `shard_size`, `disable`, `strict`, `offload`, `arena`, `short_sums` and `quiet`.
    """
    parsed = Options.parse(options)
    if target is _NOTHING:
        return partial(apply_passes, **options)
    check_calibration()
    if is_untested() and (error := failure_of_small_steps(parsed.executor)):
        return unrewritten(error, target, **options)
    if isinstance(target, nn.Module):
        follow(target, parsed)
    if isinstance(target, (ScriptModule, CompiledScriptModule)):
        return compile_script_module(target, parsed)
    if isinstance(target, nn.Module):
        return compile_module(target, parsed)
    if isinstance(target, Optimizer):
        return compile_optimizer(target, parsed)
    if callable(target) and not isinstance(target, (type, Tensor)):
        compiled = compile_function(target, parsed)
        setattr(compiled, MARK, parsed)
        return compiled
    given = f"the class {target.__name__}" if isinstance(target, type) else f"a {type(target).__name__}"
    raise TypeError(f"apply_passes takes an nn.Module, a torch.optim.Optimizer or a function, not {given}")


@contextmanager
def temporarily_compiled(target: Any) -> Iterator[Callable[..., Any]]:
    """What to call to run `target` through lowtide, under the default options if it has none."""
    if isinstance(target, Optimizer):
        yield target.step if isinstance(target.step, CompiledStep) else CompiledStep(target, Options())
    elif _is_compiled(target):
        yield target
    elif isinstance(target, nn.Module) and not isinstance(target, ScriptModule):
        yield apply_passes(target.__call__)
    else:
        yield apply_passes(target)


def _is_compiled(target: Any) -> bool:
    if isinstance(target, nn.Module):
        return any(_has_compiled_forward(part) or is_torch_compiled(part) for part in target.modules())
    return hasattr(target, MARK) or isinstance(target, CompiledForward) or is_torch_compiled(target)


def _has_compiled_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    while forward is not None and not isinstance(forward, CompiledForward):  # a trainer may have wrapped it
        forward = getattr(forward, "__wrapped__", None)
    return forward is not None or isinstance(module, CompiledScriptModule)
