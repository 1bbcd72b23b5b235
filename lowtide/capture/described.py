"""A described `autograd.Function` is not traced. Each form of its call becomes two custom ops with split rules.

The op for backward runs the function's forward again, so lowtide need not know what that saves.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lowtide import registrations
from lowtide.compat.autograd import with_autograd_kernels
from lowtide.graph.ops.describe import Amount, describe_op
from lowtide.graph.ops.equations import Terms

_library = torch.library.Library("lowtide_described", "FRAGMENT")
_numbers = itertools.count()
# Backward repeats forward, and takes about twice that for its own work.
_FORWARDS_IN_BACKWARD = 3


@dataclass(frozen=True, eq=False)
class Description:
    function: Any
    when: Callable[..., bool]
    terms: Terms | None
    results: Callable[..., Any]
    flops: Amount | None
    scratch: Amount | None
    overwrites: bool
    _forms: dict[Hashable, Form] = field(default_factory=dict)

    def form_of(self, arguments: Sequence[Any]) -> Form:
        """The tensors among `arguments` are fake."""
        devices = sorted({each.device.type for each in arguments if isinstance(each, Tensor)})
        casts = [(x, torch.get_autocast_dtype(x), torch.is_autocast_enabled(x)) for x in devices if x != "meta"]
        key = tuple(map(_kind, arguments)), tuple(casts), torch.is_grad_enabled()
        if key not in self._forms:
            self._forms[key] = Form(self, arguments, casts)
        return self._forms[key]


described: dict[Any, Description] = {}


def describe_function(
    function: Any,
    *,
    when: Callable[..., bool] = lambda *_: True,
    split: str | None = None,
    sums: str = "",
    results: Callable[..., Any] | None = None,
    flops: Amount | None = None,
    scratch: Amount | None = None,
    overwrites: bool = False,
) -> None:
    """It is pure for the arguments that `when` accepts, except that with `overwrites` it may change its tensors."""
    terms = None if split is None else Terms.parse(split, sums)
    parameters = inspect.signature(function.forward).parameters.values()
    if terms and len(terms.operands) > len(parameters) and all(x.kind is not x.VAR_POSITIONAL for x in parameters):
        raise ValueError(f"split={split!r} has more terms than its forward has arguments")
    described[function] = Description(function, when, terms, results or function.apply, flops, scratch, overwrites)
    registrations.note(f"function {function.__module__}.{function.__qualname__}", (split, sums, flops, scratch))


def _kind(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return type(argument), repr(argument)
    return argument.dtype, argument.requires_grad, _ones(argument)


def _ones(tensor: Tensor) -> tuple[bool, ...]:
    return tuple(type(size) is int and size == 1 for size in tensor.shape)


class Form:
    """A call with given constants and ranks. `op` takes its tensors, and gives the tensors that are `present`."""

    def __init__(self, description: Description, arguments: Sequence[Any], casts: Sequence[Any]) -> None:
        self._description, self._casts = description, casts
        self._places = [at for at, each in enumerate(arguments) if isinstance(each, Tensor)]
        self._constants = [None if isinstance(each, Tensor) else each for each in arguments]
        tensors = [arguments[at] for at in self._places]
        self._trained = [at for at, each in enumerate(tensors) if each.requires_grad and torch.is_grad_enabled()]
        example = description.results(*arguments)
        self.is_several = isinstance(example, tuple)
        self.present = [each is not None for each in (example if self.is_several else [example])]
        results = _tensors_in(example)
        self._floating = [at for at, each in enumerate(results) if each.is_floating_point()]
        name = f"{description.function.__name__}_{next(_numbers)}"
        self.op = _define(name, len(tensors), len(results), self._forward, self._fake_forward)
        terms = description.terms and description.terms.spelled_out(
            {at: _ones(arguments[at]) for at in self._places},
            dict(zip(itertools.compress(itertools.count(), self.present), map(_ones, results), strict=True)),
        )
        flops, scratch = (self._amount(each) for each in (description.flops, description.scratch))
        copies = self._bytes if description.overwrites else lambda *_: 0
        _describe(self.op, terms, flops, lambda *given: copies(*given) + (scratch(*given) if scratch else 0))
        if self._trained and self._floating:
            self._define_backward(f"{name}_backward", terms, flops, scratch)

    def _define_backward(self, name: str, terms: Terms | None, flops: Any, scratch: Any) -> None:
        count = len(self._floating)
        op = _define(name, count + len(self._places), len(self._trained), self._backward, self._fake_backward)

        def needs(*given: Tensor) -> int:
            copied = given if self._description.overwrites else ()
            return self._bytes(*given[:count], *copied) + (scratch(*given[count:]) if scratch else 0)

        def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
            tangents = [given[at] for at in self._floating]
            # A second derivative needs the function's own backward, under autograd.
            run = self._gradients if torch.is_grad_enabled() else op
            gradients = dict(zip(self._trained, _tensors_in(run(*tangents, *ctx.saved_tensors)), strict=True))
            return tuple(map(gradients.get, range(len(self._places))))

        work = flops and (lambda *given: _FORWARDS_IN_BACKWARD * flops(*given[count:]))
        tangents = tuple(f"tensor{at}" for at in range(count))
        _describe(op, terms and terms.of_gradients(self._floating, self._trained), work, needs, linear=[tangents])
        torch.library.register_autograd(self.op, backward, setup_context=_save_inputs, lib=_library)

    def _arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        given = dict(zip(self._places, tensors, strict=True))
        return [given.get(at, constant) for at, constant in enumerate(self._constants)]

    def _amount(self, amount: Amount | None) -> Any:
        if amount is None:
            return None
        return lambda *tensors: amount(*self._arguments(tensors)) if callable(amount) else amount

    @staticmethod
    def _bytes(*tensors: Tensor) -> int:
        return sum(each.nbytes for each in tensors)

    def _run(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        with ExitStack() as stack:
            for device, dtype, is_enabled in self._casts:
                stack.enter_context(torch.autocast(device, dtype, is_enabled, cache_enabled=False))
            return _tensors_in(function(*self._arguments(tensors)))

    def _protected(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [each.clone() if self._description.overwrites else each for each in tensors]

    def _forward(self, *tensors: Tensor) -> Any:
        with torch.no_grad():
            return _own(self._run(self._description.function.apply, self._protected(tensors)), tensors)

    def _fake_forward(self, *tensors: Tensor) -> Any:
        with torch.no_grad():
            return _own([x.new_empty(x.shape) for x in self._run(self._description.results, tensors)], ())

    def _backward(self, *given: Tensor) -> Any:
        count = len(self._floating)
        with with_autograd_kernels(), torch.no_grad():
            tensors = [each.detach().requires_grad_(at in self._trained) for at, each in enumerate(given[count:])]
            return _own(self._gradients(*given[:count], *tensors), given)

    def _fake_backward(self, *given: Tensor) -> Any:
        tensors = given[len(self._floating) :]
        return _own([tensors[at].new_empty(tensors[at].shape) for at in self._trained], ())

    def _gradients(self, *given: Tensor) -> list[Tensor]:
        count, is_differentiated = len(self._floating), torch.is_grad_enabled()
        with torch.enable_grad():
            tensors = [each.view_as(each) for each in given[count:]]  # one tensor may be two of the arguments
            results = self._run(self._description.function.apply, self._protected(tensors))
        pairs = [(results[at], x) for at, x in zip(self._floating, self._protected(given[:count]), strict=True)]
        outputs, tangents = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        inputs = [tensors[at] for at in self._trained]
        found = torch.autograd.grad(outputs, inputs, tangents, create_graph=is_differentiated, materialize_grads=True)
        return list(found)


def _save_inputs(ctx: Any, inputs: Sequence[Tensor], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _tensors_in(result: Any) -> list[Tensor]:
    return [each for each in (result if isinstance(result, (tuple, list)) else [result]) if each is not None]


def _own(results: Sequence[Tensor], given: Sequence[Tensor]) -> Any:
    """As an op must return them: contiguous, and each in memory of its own."""
    taken, owned = {each.untyped_storage() for each in given}, []
    for result in results:
        is_own = result.untyped_storage() not in taken and result.is_contiguous() and not result.storage_offset()
        owned.append(result.detach() if is_own else result.detach().clone(memory_format=torch.contiguous_format))
        taken.add(result.untyped_storage())
    return tuple(owned) if len(owned) > 1 else owned[0]


def _define(name: str, tensors: int, results: int, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    arguments = ", ".join(f"Tensor tensor{at}" for at in range(tensors))
    _library.define(f"{name}({arguments}) -> ({', '.join(['Tensor'] * results)})")
    _library.impl(name, torch.compiler.disable(run), "CompositeExplicitAutograd")
    op = getattr(torch.ops.lowtide_described, name).default
    torch.library.register_fake(op, fake, lib=_library)
    return op


def _describe(op: Any, terms: Terms | None, flops: Any, scratch: Any, **facts: Any) -> None:
    split = {"split": terms.text, "sums": terms.sums} if terms else {}
    describe_op(op, pure=True, flops=flops, scratch=scratch, **split, **facts)
