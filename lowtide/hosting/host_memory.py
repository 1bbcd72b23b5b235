"""How much more of the host's memory this process can take."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

_PROCESS = Path("/proc/self")
# Pinned pages cannot be swapped out. This much is left for compilers, data loaders and the files' cache.
_LEFT_UNPINNED = 4 << 30


class _Controller(NamedTuple):
    """The files of one version of cgroups. `cached` are the entries of memory.stat that the kernel frees on demand."""

    limits: tuple[str, ...]
    usage: str
    cached: tuple[str, ...]


# By the type of file system.
_CONTROLLERS = {
    "cgroup": _Controller(
        ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
    "cgroup2": _Controller(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
}


def available_bytes() -> int:
    """The least that the system, the container and the process's own limits leave."""
    return max(0, min([psutil.virtual_memory().available, *_left_by_cgroups(), *_left_by_rlimits()]))


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def spare_for_homes() -> int:
    """What may be pinned. The limit on a process's data does not count such mappings."""
    return max(0, min([psutil.virtual_memory().available, *_left_by_cgroups()]) - _LEFT_UNPINNED)


def _left_by_rlimits() -> Iterator[int]:
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            limit, _ = process.rlimit(resource)
            if limit != psutil.RLIM_INFINITY:
                yield limit - taken


def _left_by_cgroups() -> Iterator[int]:
    for folder, controller in _cgroups(_PROCESS):
        for name in controller.limits:
            with suppress(OSError, ValueError):  # a group without a limit has no such file, or "max" in it
                limit = int((folder / name).read_text())
                if limit < psutil.virtual_memory().total:
                    yield limit - _taken(folder, controller)


def _taken(folder: Path, controller: _Controller) -> int:
    entries = (line.split() for line in _lines(folder / "memory.stat"))
    cached = sum(int(nbytes) for name, nbytes in entries if name in controller.cached)
    return int((folder / controller.usage).read_text()) - cached


@cache
def _cgroups(process: Path) -> list[tuple[Path, _Controller]]:
    """The process's group and those above it, since a job's limit is often set on one of those."""
    own = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    found = []
    for line in _lines(process / "mountinfo"):
        mount, _, system = (part.split() for part in line.partition(" - "))
        kind, root, point = system[0], mount[3], mount[4]
        if kind in own and (kind == "cgroup2" or "memory" in system[-1].split(",")):
            # A container may have only its own group mounted.
            inner = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            found += [(point / each, _CONTROLLERS[kind]) for each in (inner, *inner.parents)]
    return found


def _lines(file: Path) -> list[str]:
    with suppress(OSError):
        return file.read_text(errors="replace").splitlines()
    return []
