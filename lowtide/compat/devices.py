"""What torch keeps for each kind of device: autocast's state and a default generator."""

from __future__ import annotations

import torch


def autocast_types() -> dict[str, torch.dtype]:
    """The type that autocast casts to, for each kind of device on which it is on."""
    kinds = filter(torch.is_autocast_enabled, torch._C._autocast_supported_devices())
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    generators = getattr(getattr(torch, device.type, None), "default_generators", ())
    return generators[device.index or 0] if generators else None
