"""Answers kept on the immutable object that they are about."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

Subject = TypeVar("Subject")
Answer = TypeVar("Answer")

# Without the lock that it takes before Python 3.12, which planning cannot afford.
if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value


def remembered(question: Callable[[Subject], Answer]) -> Callable[[Subject], Answer]:
    """Like `functools.cache`, but the answer goes when its subject does."""
    name = f"_{question.__name__}"

    @functools.wraps(question)
    def ask(subject: Subject) -> Answer:
        try:
            return subject.__dict__[name]
        except KeyError:
            return subject.__dict__.setdefault(name, question(subject))

    return ask
