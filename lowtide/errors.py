"""The errors and warnings that lowtide raises on its own account."""

from __future__ import annotations

import warnings
from collections import Counter

from torch import distributed

from lowtide.progress import say


class LowtideError(RuntimeError):
    """Something inside lowtide failed. Without `strict=True` this is a warning, and the code runs unrewritten."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self._rank = _this_rank()

    def __str__(self) -> str:
        others = "\nThe other ranks fail at their next collective, once this one exits or the group's timeout passes."
        return self._rank + super().__str__() + others if self._rank else super().__str__()


class BudgetError(LowtideError):
    """No plan fits the byte budget. `lowest` is the lowest peak that can be reached."""

    def __init__(self, message: str, lowest: int = 0) -> None:
        super().__init__(message)
        self.lowest = lowest


class ChangedTextError(LowtideError):
    """lowtide edits a line of Inductor's generated code, and this torch words that line otherwise."""

    def __init__(self, what: str, text: str) -> None:
        super().__init__(f"Inductor writes {what} in a way that lowtide does not know: {text.strip()[:120]!r}")


class LowtideWarning(UserWarning):
    """lowtide runs the code correctly, but not in the way that was asked for."""


_warned: set[str] = set()
# How often each part of lowtide has failed without raising.
survived: Counter[str] = Counter()


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        text = f"lowtide: {_this_rank()}{message}"
        try:
            warnings.warn(text, LowtideWarning, stacklevel=2)
        except LowtideWarning:  # the user's filter asks for an error
            raise
        except Exception:  # stderr is closed, or cannot encode the text
            say(f"{text}\n")


def _this_rank() -> str:
    if not distributed.is_available() or not distributed.is_initialized():
        return ""
    return f"on rank {distributed.get_rank()} of {distributed.get_world_size()}, "


def survive(error: Exception, what: str, instead: str, *, strict: bool) -> str:
    """Raise for a failure of our own if `strict`, or else warn once. Returns the reason for the report."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    reason = f"{what} failed with {type(error).__name__}: {first_line}"
    if strict:
        raise LowtideError(reason) from error
    survived[what] += 1
    warn_once(what, f"{reason}. {instead}; pass strict=True to raise.")
    return reason
