"""Sizes as people read them."""

from __future__ import annotations


def size_text(nbytes: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(nbytes) >= scale:
            return f"{nbytes / scale:,.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{int(nbytes)} B"
