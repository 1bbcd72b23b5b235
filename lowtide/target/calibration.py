"""The file in which `lowtide calibrate` keeps what it has measured. Machines that share a home each have an entry."""

from __future__ import annotations

import json
import math
import os
import platform
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch

from lowtide.errors import LowtideError
from lowtide.target.gpus import Gpu

# Another path for the file, or 0 for the built-in constants.
SETTING = "LOWTIDE_CALIBRATION"

# The fields of `Machine` that the file may set.
MEASURED = frozenset({
    "float32_flops", "tf32_flops", "float16_flops", "bfloat16_flops", "attention_share", "convolution_share",
    "element", "transcendental", "draw", "bandwidth", "cache_bandwidth", "heavy_traffic", "mapping_bandwidth", "link",
    "launch", "generated_launch", "entry", "scalar", "turn", "slicing", "heavy_launch", "unvectorised",
})  # fmt: skip

Constants = Mapping[str, float]


def calibration_file() -> Path | None:
    if (setting := os.environ.get(SETTING)) == "0":
        return None
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(setting) if setting else Path(folder, "lowtide", "machines.json")


def entry_name(gpu: Gpu | None) -> str:
    """A CPU's rates depend on how many threads torch may use."""
    if gpu is None:
        return f"{_cpu_name()}, threads: {torch.get_num_threads()}"
    return f"{gpu.name or gpu.maker}, processors: {gpu.processors}"


def measured(name: str) -> Constants:
    """Empty if the file has no such entry."""
    return _entries(calibration_file()).get(name, {})


def check_calibration() -> None:
    """Raise for a damaged file now. During a compilation the error would only leave the code unrewritten."""
    _entries(calibration_file())


def save(file: Path, name: str, constants: Constants) -> None:
    """The other entries stay, unless the file is damaged."""
    _entries.cache_clear()
    try:
        entries = _entries(file)
    except LowtideError:
        entries = {}
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f"{file.name}.{os.getpid()}")  # so that a job that starts now never reads half a file
    draft.write_text(json.dumps({**entries, name: constants}, indent=2) + "\n", encoding="utf-8")
    draft.replace(file)
    _entries.cache_clear()


@cache
def _entries(file: Path | None) -> Mapping[str, Constants]:
    """A process reads the file once, so that all its plans are for one machine."""
    if file is None or not os.path.exists(file):
        return {}
    try:
        entries = json.loads(file.read_text(encoding="utf-8"))
        _check(entries)
    except (OSError, ValueError) as error:
        mends = f"Run `lowtide calibrate` again, delete the file, or set {SETTING}=0."
        raise LowtideError(f"the calibration in {file} cannot be read: {error}. {mends}") from None
    return entries


def _check(entries: object) -> None:
    if not isinstance(entries, dict) or not all(isinstance(each, dict) for each in entries.values()):
        raise ValueError("it must map each machine's name to its constants")
    for constants in entries.values():
        for name, number in constants.items():
            if name not in MEASURED:
                raise ValueError(f"there is no constant named {name!r}")
            if type(number) not in (int, float) or not 0 < number < math.inf:
                raise ValueError(f"{name} must be a positive number, not {number!r}")


@cache
def _cpu_name() -> str:
    return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}, cores: {os.cpu_count()}"
