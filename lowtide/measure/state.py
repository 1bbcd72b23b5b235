"""Finds everything that a step can reach and change, saves it, and restores it in place.

Running the step on a copy would not work, because a function reaches its model and optimizer through its closure or its
globals.
"""

from __future__ import annotations

import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lowtide.compat import torchscript
from lowtide.compat.dataless import has_data
from lowtide.measure.reference import widen_in_place

_LIBRARIES = tuple(sysconfig.get_paths()[kind] for kind in ("stdlib", "purelib", "platlib"))
_SYSTEM = sys.stdlib_module_names - {"types", "argparse", "collections"}  # these three make plain containers
_NUMBERS = (bool, int, float)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


class SavedState:
    """The tensors, gradients, containers, attributes, variables and random states reachable from `roots`."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        objects = [value for _, value in reachable(roots)]
        tensors = [value for value in objects if isinstance(value, Tensor)]
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
        self._tensors = {id(tensor): _SavedTensor(tensor) for tensor in tensors}
        self._undo = [*(undo for value in objects for undo in _undoers(value)), *_random_undoers()]

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for saved in self._tensors.values():
            saved.restore_value()
        for saved in self._tensors.values():  # afterwards, since a gradient must have its tensor's type
            saved.restore_gradient()

    def widen(self) -> None:
        """Turn every tensor to float64, until `restore`."""
        for _, value in reachable(self._roots):
            if isinstance(value, Tensor) and value.is_leaf:
                widen_in_place(value)

    def values(self) -> dict[str, Any]:
        """Copies of the tensors, their gradients and the Python numbers as they are now, by name."""
        found: dict[str, Any] = {}
        for name, value in reachable(self._roots):
            if isinstance(value, _NUMBERS):
                found[name] = value
            elif isinstance(value, Tensor):
                found[name] = self._copy(value)
                if value.is_leaf and value.requires_grad:
                    found[f"{name}.grad"] = None if value.grad is None else self._copy(value.grad)
        return found

    def _copy(self, tensor: Tensor) -> Tensor:
        saved = self._tensors.get(id(tensor))  # frozen weights and data sets are held once, however many runs
        return saved.value if saved and _identical(tensor, saved.value) else host_copy(tensor)


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True) if has_data(tensor) else tensor


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.memory, self.value = tensor, tensor.data, host_copy(tensor)
        self.gradient = tensor.grad if tensor.is_leaf else None

    def restore_value(self) -> None:
        if self.tensor.is_leaf:
            self.tensor.grad = None
            self.tensor.data = self.memory
        if has_data(self.memory) and not _identical(self.memory, self.value):
            target, value = self.tensor.data, self.value
            for dim, stride in enumerate(target.stride() if target.layout is torch.strided else ()):
                if stride == 0:  # an expanded tensor cannot be written as a whole
                    target, value = target.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
            target.copy_(value)

    def restore_gradient(self) -> None:
        if self.gradient is not None:
            self.tensor.grad = self.gradient


def _identical(tensor: Tensor, saved: Tensor) -> bool:
    if (tensor.dtype, tensor.shape, tensor.layout) != (saved.dtype, saved.shape, torch.strided):
        return False
    tensor = tensor.detach().cpu()
    return torch.equal(tensor, saved) or bool(((tensor == saved) | (tensor.isnan() & saved.isnan())).all())


def _undoers(value: Any) -> Iterator[Callable[[], object]]:
    if isinstance(value, (dict, list, set, deque)):
        yield partial(_refill, value, list(value.items() if isinstance(value, dict) else value))
    elif isinstance(value, torch.Generator):
        yield partial(value.set_state, value.get_state())
    elif isinstance(value, random.Random):
        yield partial(value.setstate, value.getstate())
    elif isinstance(value, FunctionType):
        for cell in _cells(value).values():
            yield partial(setattr, cell, "cell_contents", cell.cell_contents)
        for _, namespace, key in _globals(value):
            yield partial(namespace.__setitem__, key, namespace[key])
    elif isinstance(value, torch.jit.ScriptModule):
        yield from (partial(attribute.set, attribute.get()) for attribute in torchscript.attributes(value))
    elif _has_attributes(value):
        yield from _undoers(vars(value))
        for key in _MODULE_INTERNALS if isinstance(value, nn.Module) else ():
            yield from _undoers(vars(value).get(key))


def _refill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        if len(container) != len(items) or any(container.get(key, items) is not value for key, value in items):
            container.clear()
            container.update(dict(items))
    elif list(map(id, container)) != list(map(id, items)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _random_undoers() -> Iterator[Callable[[], object]]:
    yield partial(random.setstate, random.getstate())
    yield partial(torch.set_rng_state, torch.get_rng_state())
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        module = torch.get_device_module(accelerator)
        if getattr(module, "is_initialized", lambda: True)():  # asking for a state would start the driver
            for index in range(module.device_count()):
                yield partial(module.set_rng_state, module.get_rng_state(index), index)
    if numpy_random := sys.modules.get("numpy.random"):
        yield partial(numpy_random.set_state, numpy_random.get_state())


def reachable(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each reachable object once, under its shortest name. Optimizers come last, so a weight is named by its module."""
    queue, later = deque(roots.items()), deque[tuple[str, Any]]()
    seen: dict[int, tuple[str, Any]] = {}
    while queue or later:
        name, value = (queue or later).popleft()
        if isinstance(value, _NUMBERS):
            yield name, value
        elif id(value) not in seen:
            seen[id(value)] = name, value
            yield name, value
            children = _children(name, value, lambda key: seen[id(key)][0] if id(key) in seen else "tensor")
            (later if isinstance(value, torch.optim.Optimizer) else queue).extend(children)


def _children(name: str, value: Any, name_of: Callable[[Tensor], str]) -> Iterator[tuple[str, Any]]:
    prefix = f"{name}." if name else ""
    if isinstance(value, dict):
        for key, child in value.items():
            yield f"{name}[{name_of(key) if isinstance(key, Tensor) else repr(key)}]", child
    elif isinstance(value, (list, tuple, deque)):
        yield from ((f"{name}[{index}]", child) for index, child in enumerate(value))
    elif isinstance(value, MethodType):
        yield from (("self", value.__self__), (name, value.__func__))
    elif isinstance(value, partial):
        yield from ((name, value.func), (f"{prefix}args", value.args), *value.keywords.items())
    elif isinstance(value, FunctionType):
        yield from _variables(value).items()
    elif _has_attributes(value):
        if isinstance(value, nn.Module):
            members = *value.named_parameters(recurse=False), *value.named_buffers(recurse=False)
            yield from ((prefix + key, child) for key, child in (*members, *value.named_children()))
            if isinstance(value, torch.jit.ScriptModule):
                return
        hidden = _MODULE_INTERNALS if isinstance(value, nn.Module) else ()
        yield from ((prefix + key, child) for key, child in vars(value).items() if key not in hidden)
        for kind in type(value).__mro__:  # for the globals that its methods use
            yield from ((name, method) for method in vars(kind).values() if _is_users(method))
    if (inner := vars(value).get("__wrapped__") if hasattr(value, "__dict__") else None) is not None:
        yield name, inner


def _has_attributes(value: Any) -> bool:
    if isinstance(value, (Tensor, type, ModuleType)) or not hasattr(value, "__dict__"):
        return False
    # Leave out compilers' caches, which must survive a restore, and loggers, files and threads, which are not training
    # state.
    home = type(value).__module__
    is_machinery = home.startswith(("lowtide.", "torch._", "torch.fx.")) or home.partition(".")[0] in _SYSTEM
    return isinstance(value, (nn.Module, torch.optim.Optimizer)) or not is_machinery


def _is_users(function: Any) -> bool:
    return isinstance(function, FunctionType) and _is_users_code(function.__globals__, function.__code__.co_filename)


def _is_users_code(namespace: dict[str, Any], file: str | None) -> bool:
    package = namespace.get("__name__", "").partition(".")[0]
    return package not in ("lowtide", "torch") and file is not None and not file.startswith(_LIBRARIES)


def _variables(function: FunctionType) -> dict[str, Any]:
    found = {name: cell.cell_contents for name, cell in _cells(function).items()}
    found |= {name: namespace[key] for name, namespace, key in _globals(function)}
    return found | {f"{function.__name__}.defaults": (function.__defaults__, function.__kwdefaults__)}


def _cells(function: FunctionType) -> dict[str, CellType]:
    if function.__globals__.get("__name__", "").startswith(("lowtide.", "torch.")):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if cell != CellType()}


def _globals(function: FunctionType) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The globals that a user's function names, in its own module and the user's others. Libraries are not searched."""
    names = _names(function.__code__) if _is_users(function) else []
    for name in filter(function.__globals__.__contains__, names):
        yield name, function.__globals__, name
        value = function.__globals__[name]
        if isinstance(value, ModuleType) and _is_users_code(vars(value), vars(value).get("__file__")):
            yield from ((f"{name}.{key}", vars(value), key) for key in names if key in vars(value))


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]
