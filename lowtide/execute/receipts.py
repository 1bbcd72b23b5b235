"""Keeps on disk where Inductor's cache has each segment's code. Finding that otherwise means tracing the segment."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowtide.cache.store import Entry, tolerating
from lowtide.compat.inductor import Receipt, load_kernels, receipt_for
from lowtide.compat.symbolic import Scope
from lowtide.graph.sizes import evaluate


def cached_kernels(describe: Callable[[], Any], scope: Scope, generate: Callable[[], Any]) -> tuple[Any, list[Any]]:
    """Code that is right for the sizes of `scope`, and the conditions under which it is right for others.

    `describe` gives all that `generate` depends on, except the sizes.
    """
    entry = Entry.of("kernels", describe)
    variants: list[tuple[Receipt, list[Any]]] = entry.load() or []
    for receipt, conditions in variants:
        with tolerating("kernels", "not read"):
            fits = all(evaluate(condition, scope.sizes) for condition in conditions)
            if fits and (generated := load_kernels(receipt, scope)):
                entry.note(hit=True)
                return generated, conditions
    entry.note(hit=False)
    generated, conditions = generate(), scope.conditions()
    if new := receipt_for(generated):
        entry.save_first((new, conditions), variants)
    return generated, conditions
