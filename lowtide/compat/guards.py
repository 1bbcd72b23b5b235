"""What tracing assumes about symbolic sizes, in a form that another process can check and assume again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext

from lowtide.compat.symbolic import SYMBOLIC_NUMBERS


class Guards:
    """The guards on a graph's fake inputs. Make it before tracing."""

    def __init__(self, fakes: Sequence[Any], shape_env: Any) -> None:
        self._shape_env = shape_env
        numbers = (number for fake in fakes for number in _numbers_in(fake) if isinstance(number, torch.SymInt))
        self._sizes = list({number.node.expr: number for number in numbers}.values())
        # A CPU's scalar tensor has a symbol for its content.
        memos = (getattr(fake, "item_memo", None) for fake in fakes)
        self._contents = {memo.node._expr for memo in memos if isinstance(memo, SYMBOLIC_NUMBERS)}
        self._on_aliasing = _count_guards_on_aliasing()

    def are_on_sizes_only(self) -> bool:
        guards = self._shape_env.guards if self._shape_env else ()
        on_contents = any(guard.expr.free_symbols & self._contents for guard in guards)
        return not on_contents and _count_guards_on_aliasing() == self._on_aliasing

    def text(self) -> str:
        """All that is assumed by now, as Python. It includes Dynamo's guards, since tracing relies on those too."""
        if not self._sizes:
            return ""
        symbols = set().union(*(size.node._expr.free_symbols for size in self._sizes))
        guards = [guard for guard in self._shape_env.guards if guard.expr.free_symbols <= symbols]
        return self._shape_env.produce_guards_expression(self._sizes, guards=guards) or ""

    def hold(self, text: str) -> bool:
        """Whether the present sizes pass. This assumes nothing."""
        return not text or self._shape_env.evaluate_guards_expression(text, [size.node.hint for size in self._sizes])

    def assume(self, text: str) -> bool:
        """Make Dynamo check `text` on every call."""
        return not text or bool(self._shape_env.evaluate_guards_expression(text, self._sizes))


def _numbers_in(fake: Any) -> tuple[Any, ...]:
    return (*fake.shape, *fake.stride(), fake.storage_offset()) if isinstance(fake, Tensor) else (fake,)


def _count_guards_on_aliasing() -> int:
    context = TracingContext.try_get()
    return len(context.guards_context.aotautograd_guards) if context else 0
