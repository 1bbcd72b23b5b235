"""What every key holds: lowtide's source and policy, what users registered, torch's settings, and the devices."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import sympy
import torch

from lowtide import registrations
from lowtide.cache.keys import UncacheableError
from lowtide.compat.caches import torch_settings
from lowtide.compat.inductor import inductor_fingerprint
from lowtide.policy import policy
from lowtide.target.devices import target_of
from lowtide.target.machines import machine_for


def digest_of_source(package: Path) -> str | None:
    """None if the package was installed without its source."""
    # In a checkout, `passes` and `rewrites` are links, which `rglob` does not follow.
    folders = os.walk(package, followlinks=True)
    files = sorted(Path(folder, name) for folder, _, names in folders for name in names if name.endswith(".py"))
    digest = hashlib.sha256()
    try:
        for file in files:
            digest.update(bytes(file.relative_to(package)) + hashlib.sha256(file.read_bytes()).digest())
    except OSError:
        return None
    return digest.hexdigest() if files else None


# Taken at import, because the files may be edited or upgraded while the process runs the old code.
SOURCE = digest_of_source(Path(__file__).parent.parent)


def environment(devices: Iterable[torch.device], executor: str) -> tuple[Any, ...]:
    if SOURCE is None:
        raise UncacheableError("lowtide's source cannot be read")
    inductor = inductor_fingerprint() if executor == "inductor" else executor
    if inductor is None:
        raise UncacheableError("Inductor does not cache under its present settings")
    if (registered := registrations.fingerprint()) is None:
        raise UncacheableError("a registered op or rewrite refers to an object that cannot be part of a key")
    hardware = frozenset(map(_hardware, set(devices)))
    return SOURCE, registered, policy(), sys.version, sympy.__version__, torch_settings(), inductor, hardware


def _hardware(device: torch.device) -> tuple[Any, ...]:
    return device, machine_for(device), target_of(device)
