"""The recorded file of each case, and the platform that its figures hold for."""

from __future__ import annotations

import json
import platform
from pathlib import Path
from typing import Any

import torch

from golden.case import Case
from golden.observe import Observation

FOLDER = Path(__file__).parent / "recorded"

Record = dict[str, Any]


def record_of(case: Case, observations: list[Observation]) -> Record:
    return {
        "platform": current_platform(case),
        "eager_peak": observations[0].eager_peak,
        **{seen.executor: {"fired": seen.fired, "refused": seen.refused, "peak": seen.peak} for seen in observations},
    }


def load(case: Case) -> Record | None:
    path = FOLDER / f"{case.name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def save(case: Case, record: Record) -> None:
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{case.name}.json").write_text(json.dumps(record, indent=2) + "\n")


def current_platform(case: Case) -> dict[str, str]:
    """What the case's peak depends on, besides lowtide."""
    described = {"torch": ".".join(torch.__version__.split(".")[:2]), "machine": platform.machine()}
    if case.low_precision or case.convolves:
        features = getattr(torch.cpu, "get_capabilities", dict)()
        native = sorted(name for name, present in features.items() if present and name.endswith(("bf16", "fp16")))
        described["kernels"] = " ".join([torch.backends.cpu.get_cpu_capability(), *native])
    return described
