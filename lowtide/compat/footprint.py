"""What generated code allocates and frees, found by running its wrapper on meta tensors with the kernels left out."""

from __future__ import annotations

import ast
import builtins
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Event(NamedTuple):
    """Bytes taken, or given back if negative. `input` says which input's those are, if they are an input's.

    `buffer` numbers the memory, the tensor inputs' first. `requested` is true if the wrapper itself asked for it, and
    not a library. A library call that takes `scratch` bytes while it runs has an event of no bytes after those of its
    results. At the end comes an event of no bytes for each `output`, which says the buffer that it is in.
    """

    nbytes: int
    input: int | None = None
    buffer: int = -1
    requested: bool = False
    output: int | None = None
    scratch: int = 0


Tracer = Callable[[list[Any]], list[Event]]
# Of an operator, its arguments, its keywords and its results.
Scratch = Callable[[Any, Any, Any, Any], int]


def allocation_tracer(generated: Any, scratch: Scratch) -> Tracer:
    """The result takes the wrapper's arguments in a list, which it empties."""
    from torch._inductor.select_algorithm import extern_kernels

    tree = ast.parse(generated.source_code)
    wrapper = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "call")
    names = _Names(vars(builtins), torch=torch, aten=torch.ops.aten, math=math, inf=math.inf, nan=math.nan)
    names.update(device=lambda *_, **__: torch.device("meta"), extern_kernels=extern_kernels, reinterpret_tensor=_view)
    exec(compile(ast.Module([wrapper], []), "<lowtide footprint>", "exec"), names)
    leading = [None] * (len(wrapper.args.args) - 1)  # in some versions it is a method

    def trace(arguments: list[Any]) -> list[Event]:
        with _Tracker(arguments, scratch) as tracker:
            outputs = names["call"](*leading, arguments)
        tensors = [(index, each) for index, each in enumerate(outputs) if isinstance(each, Tensor)]
        return tracker.events + [Event(0, None, tracker.known[x.untyped_storage()], output=at) for at, x in tensors]

    return trace


class _Nothing:
    """Stands for a kernel, a check or a stream. A call gives back its only argument, as a realigning copy would."""

    def __call__(self, *args: Any, **_: Any) -> Any:
        return args[0] if len(args) == 1 else None

    def __getattr__(self, name: str) -> _Nothing:
        return self


class _Names(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return _empty if name.startswith("empty_strided") else _Nothing()


def _empty(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, **_: Any) -> Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device="meta")


def _view(tensor: Tensor, shape: Sequence[int], stride: Sequence[int], offset: int = 0) -> Tensor:
    return tensor.as_strided(shape, stride, tensor.storage_offset() + offset)


class _Tracker(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Any], scratch: Scratch) -> None:
        super().__init__()
        self._scratch = scratch
        self.events: list[Event] = []
        self.known: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        for index, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                self._watch(argument.untyped_storage(), index)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default:  # a CPU's scalar, on its way into a GPU's kernel
            return 1
        results = func(*args, **(kwargs or {}))
        for result in tree_leaves(results):
            if isinstance(result, Tensor) and (storage := result.untyped_storage()) not in self.known:
                requested = func is torch.ops.aten.empty_strided.default
                self.events.append(Event(storage.nbytes(), None, self._watch(storage, None), requested))
        if scratch := self._scratch(func, args, kwargs or {}, results):
            self.events.append(Event(0, scratch=scratch))
        return results

    def _watch(self, storage: Any, index: int | None) -> int:
        buffer = self.known[storage] = next(self._numbers)
        weakref.finalize(storage, self.events.append, Event(-storage.nbytes(), index, buffer)).atexit = False
        return buffer
