"""What users have added to lowtide: descriptions of ops, and rewrites. A plan is valid only for one set of them."""

from __future__ import annotations

import hashlib
from typing import Any

from lowtide.compat.threads import process_lock
from lowtide.fingerprints import OpaqueError, text_of

_registered: dict[str, Any] = {}
_changes = 0


def note(key: str, definition: Any) -> None:
    """`definition` is everything that the user gave, or None if `key` was taken back."""
    global _changes
    with process_lock:
        _registered.pop(key, None)  # the order of registration is the order of the stages
        if definition is not None:
            _registered[key] = definition
        _changes += 1


def version() -> int:
    """Changes with every registration in this process."""
    return _changes


def fingerprint() -> str | None:
    """Equal in processes that registered the same things. None if one depends on an object with no stable text."""
    try:
        return hashlib.sha256(text_of(list(_registered.items())).encode()).hexdigest()
    except OpaqueError:
        return None
