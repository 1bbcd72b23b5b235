"""Autocast's state, on every kind of device."""

from __future__ import annotations

import torch


def autocast_types() -> dict[str, torch.dtype]:
    """The type that autocast casts to, for each kind of device on which it is on."""
    kinds = filter(torch.is_autocast_enabled, torch._C._autocast_supported_devices())
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}
