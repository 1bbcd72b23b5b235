"""Compiling a module in place: it and its main parts get a `forward` of their own, and nothing else changes."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from lowtide.capture.dynamo import compile_callable
from lowtide.capture.light_calls import why_light
from lowtide.capture.offloading import place_where_they_are
from lowtide.capture.overrides import is_running_eagerly, running_eagerly
from lowtide.capture.padding import expect_other_lengths
from lowtide.capture.patches import is_in_our_call
from lowtide.capture.patches.copies import BoundToModule, adopted_caller, shares_hooks
from lowtide.capture.patches.lapses import note_foreign_caller
from lowtide.compat.autograd import has_saved_tensor_hooks, is_transformed
from lowtide.compat.dynamo import is_allowed_in_graph, is_torch_compiled, is_traced_by_another_tool, leave_frame_alone
from lowtide.libraries import adapted
from lowtide.options import Options
from lowtide.patching import Need, install_patches
from lowtide.policy import policy
from lowtide.remarks import Refusal, note_refusal
from lowtide.runtime.steps import step_numbers

# Lightning and trainers like it call these instead of `forward`, and the loss is computed in them.
_STEPS = ("training_step", "validation_step", "test_step")
# The modules that were given to `apply_passes`, and a number below those of the steps that came after that.
applied: WeakKeyDictionary[nn.Module, tuple[Options, int]] = WeakKeyDictionary()


def compile_module(module: nn.Module, options: Options) -> nn.Module:
    applied[module] = options, next(step_numbers)
    install_patches(Need.OPTIMIZERS)
    for name in ("forward", *(name for name in _STEPS if inspect.isfunction(getattr(type(module), name, None)))):
        present = vars(module).get(name)
        replaced = present.replaced if isinstance(present, CompiledForward) else present
        setattr(module, name, CompiledForward(module, options, replaced, name))
    for part in _entrances(module):
        present = vars(part).get("forward")
        if isinstance(present, InnerForward):
            present = present.replaced
            setattr(part, "forward", present) if present else delattr(part, "forward")
        if options.allows("submodules") and not isinstance(present, CompiledForward):
            part.forward = InnerForward(part, options, present, "forward")
    return module


def _entrances(module: nn.Module) -> Iterator[nn.Module]:
    """The submodules that a trainer may call by themselves, such as a backbone or a head. Layers of a stack are not."""
    is_container = isinstance(module, (nn.ModuleList, nn.Sequential))
    siblings = Counter(map(type, module.children()))
    for child in module.children():
        feeds_another = isinstance(module, nn.Sequential) and child is not module[-1]
        is_layer = is_container and siblings[type(child)] > 1 and (feeds_another or not _is_head(child))
        is_foreign = isinstance(child, torch.jit.ScriptModule) or is_torch_compiled(child)
        if is_layer or is_foreign or next(child.parameters(), None) is None:
            continue
        has_parts = next(child.children(), None) is not None
        has_forward = type(child).forward is not nn.Module.forward and not is_allowed_in_graph(type(child))
        if (has_parts or _is_head(child)) and has_forward:
            yield child
        yield from _entrances(child)


def _is_head(module: nn.Module) -> bool:
    """A widening `Linear`, or another module with such a matrix, which it may store either way round."""
    widening = policy().head_widening
    if isinstance(module, nn.Linear):
        return module.out_features > widening * module.in_features
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag, nn.RNNBase, nn.RNNCellBase)) or list(module.children()):
        return False
    shapes = [weight.shape for weight in module.parameters(recurse=False) if not nn.parameter.is_lazy(weight)]
    return any(len(shape) == 2 and max(shape) > widening * min(shape) > widening for shape in shapes)


class CompiledForward(BoundToModule):
    """A module's compiled `forward`, or another method. Pickles name this class and its state's keys, so keep both.

    `replaced` is the instance attribute named `method` that it replaced, if there was one.
    """

    def __init__(self, module: nn.Module, options: Options, replaced: Callable[..., Any] | None, method: str) -> None:
        self.module, self.options, self.replaced, self.method = module, options, replaced, method
        # By the class's own method, which a library may replace later.
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._compiled_for_replicas: dict[Any, Callable[..., Any]] = {}
        self._was_called, self._placed_for = False, set[bool]()
        install_patches(Need.COPIES)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # part of a larger graph
            note_foreign_caller()
            return self._as_written()(*args, **kwargs)
        if (clone := adopted_caller(sys._getframe(1))) is not None:
            return clone.forward(*args, **kwargs)
        return self._run(args, kwargs)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._prepare_to_compile(args, kwargs):
            with running_eagerly():
                return self._original()(*args, **kwargs)
        with adapted(self.module, strict=self.options.strict):
            return self._compile()(*args, **kwargs)

    @torch.compiler.disable  # a part is called between graphs too, where Dynamo would trace this
    def _prepare_to_compile(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """False if this call is to run eagerly."""
        if why := self._why_initializing() or why_light(self.module, args, kwargs, self.options):
            note_refusal(why)
            return False
        if not self._compiled and self.options.allows("padded_lengths"):
            expect_other_lengths(args, kwargs)
        if (trains := torch.is_grad_enabled()) not in self._placed_for:
            self._placed_for.add(trains)
            place_where_they_are(self.module.parameters(), self.options, trains=trains)
        return True

    def _why_initializing(self) -> Refusal | None:
        """Dynamo would draw a lazy layer's weights while it traces, ahead of any dropout before that layer."""
        is_first, self._was_called = not self._was_called, True
        if is_first and any(map(nn.parameter.is_lazy, self.module.parameters())):
            return Refusal("capture", "the call that initializes lazy layers runs eagerly")
        return None

    def _compile(self) -> Callable[..., Any]:
        method = None if self.replaced else inspect.getattr_static(type(self.module), self.method)
        if method not in self._compiled:
            self._compiled[method] = compile_callable(self._original(), self.options)
        return self._compiled[method]

    def rebind(self, copy: nn.Module, name: str, *, is_replica: bool) -> None:
        original = vars(self).get("module", copy)  # in a pickle's cycle, this object may not have its state yet
        is_shallow = original is not copy and shares_hooks(copy, original)
        # A method that was an instance attribute before stays bound to the original, in eager too.
        if not is_shallow or name != self.method or self.replaced:
            return
        if not is_replica:
            kind = InnerForward if isinstance(self, InnerForward) else CompiledForward
            vars(copy)[name] = kind(copy, self.options, None, name)
        elif isinstance(self, InnerForward):  # Dynamo would compile again for each new one
            del vars(copy)[name]
        else:
            vars(copy)[name] = _ReplicasForward(copy, self)

    def _original(self) -> Callable[..., Any]:
        return self.replaced or getattr(type(self.module), self.method).__get__(self.module)

    def _as_written(self) -> Callable[..., Any]:
        """`_original` for Dynamo, which cannot trace `__get__` in torch 2.11."""
        return self.replaced or partial(getattr(type(self.module), self.method), self.module)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._original()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original())

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__defaults__", "__kwdefaults__", "__annotations__"):
            return getattr(self._original(), name)
        raise AttributeError(name)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "module": self.module,
            "options": asdict(self.options),
            "replaced": self.replaced,
            "method": self.method,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        CompiledForward.__init__(self, state["module"], Options(**state["options"]), state["replaced"], state["method"])


class _ReplicasForward(CompiledForward):
    """`DataParallel` makes new replicas at every call, so they share code that takes the module as an argument."""

    def __init__(self, replica: nn.Module, original: CompiledForward) -> None:
        super().__init__(replica, original.options, None, original.method)
        self._compiled_for_replicas = original._compiled_for_replicas

    def _compile(self) -> Callable[..., Any]:
        method = getattr(type(self.module), self.method)
        if method not in self._compiled_for_replicas:
            self._compiled_for_replicas.setdefault(method, compile_callable(method, self.options))
        return partial(self._compiled_for_replicas[method], self.module)


class InnerForward(CompiledForward):
    """The `forward` of a compiled module's part. It compiles only a call that comes from outside the compiled code."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._as_written()(*args, **kwargs)
        if (clone := adopted_caller(sys._getframe(1))) is not None:
            return clone.forward(*args, **kwargs)
        if _belongs_to_the_caller(self.module):
            return self._as_written()(*args, **kwargs)
        return self._run(args, kwargs)


@torch.compiler.disable
def _belongs_to_the_caller(part: nn.Module) -> bool:
    """A checkpoint repeats its call after ours has returned, and must then get the same saved tensors.

    Between graphs, Dynamo compiles any part's code but a head's, which is torch's own.
    """
    is_left_to_dynamo = is_in_our_call() and not isinstance(part, nn.Linear)
    is_inside = is_running_eagerly() or (is_left_to_dynamo and not has_saved_tensor_hooks())
    return is_inside or is_transformed() or is_traced_by_another_tool()


leave_frame_alone(InnerForward.__call__)
