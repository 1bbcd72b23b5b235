"""`lowtide.describe_op`, for a custom op or an `autograd.Function`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lowtide.capture.described import describe_function, described
from lowtide.graph.ops import describe


def describe_op(
    op: Any,
    *,
    pure: bool,
    split: str | None = None,
    sums: str = "",
    linear: str | Sequence[str | Sequence[str]] = (),
    flops: describe.Amount | None = None,
    scratch: describe.Amount | None = None,
    results: Callable[..., Any] | None = None,
) -> None:
    """Tell lowtide what a custom op does, so that it can be recomputed and sharded. docs/extending.md has examples.

    Args:
        op: What `torch.library.custom_op` returned, an entry of `torch.ops`, or a subclass of `autograd.Function`.
        pure: Its results depend only on its arguments, and it has no effect: it may be repeated, moved or dropped.
        split: Which dimensions of its tensors correspond, as in an einsum. `_` is a dimension that must stay whole.
        sums: The labels of `split` that a result lacks because it is a plain sum over them.
        linear: The arguments that an op is linear in, each by itself. A tuple of names is linear together.
        flops: Its arithmetic, if that and not memory traffic sets its time.
        scratch: The bytes that it takes while it runs, besides its results.
        results: For a function whose forward needs data: gives empty tensors of its results' shapes and types.

    `flops`, `scratch` and `results` take the op's arguments, in which tensors have shapes but no data. The first two
    may be numbers.
    """
    if not (isinstance(op, type) and issubclass(op, torch.autograd.Function)):
        if results is not None:
            raise TypeError("results is for an autograd.Function. A custom op has register_fake for that")
        describe.describe_op(op, pure=pure, split=split, sums=sums, linear=linear, flops=flops, scratch=scratch)
        return
    try:
        describe.check_promises(pure, split, sums, linear)
        if linear:
            raise ValueError("linear is for a custom op")
        if pure:
            describe_function(op, split=split, sums=sums, results=results, flops=flops, scratch=scratch)
        else:
            described.pop(op, None)
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot describe {op.__name__}: {error}") from None
