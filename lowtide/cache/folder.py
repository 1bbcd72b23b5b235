"""Where the cache is. It holds pickles and libraries, so whoever can write there can run code in this process."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from lowtide.compat.caches import default_inductor_folder, inductor_folder, move_headers, move_inductor_folder
from lowtide.errors import warn_once

_TRITON = "TRITON_CACHE_DIR"


def private_folder() -> Path:
    """Inductor's folder. If another user can write in it, Inductor is first given another, for the whole process."""
    folder, default = inductor_folder(), default_inductor_folder()
    if _weak_spot(folder):
        move_inductor_folder(folder := _in_home() if folder == default else _in_place_of(folder))
    if _TRITON in os.environ and _weak_spot(Path(os.environ[_TRITON])):
        os.environ[_TRITON] = str(folder / "triton")
    if folder != default and _weak_spot(default):
        move_headers(folder)
    return folder


def others_can_write(status: os.stat_result) -> bool:
    """Root does not count, since it can write anything."""
    return _is_anothers(status) or _lets_others(status, stat.S_IWGRP, stat.S_IWOTH)


def _in_home() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lowtide")
    with suppress(OSError):
        if folder.is_absolute():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK) and not _weak_spot(folder):
                return folder
    return _in_place_of(default_inductor_folder())


def _in_place_of(folder: Path) -> Path:
    warn_once(
        f"cache in {folder}",
        f"the cache in {folder} is not used, because another user can write {_weak_spot(folder)}. Every process will "
        "compile anew, until TORCHINDUCTOR_CACHE_DIR names a folder that only you can write.",
    )
    return Path(_temporary().name)


@cache
def _temporary() -> TemporaryDirectory[str]:
    """It is deleted when the process ends."""
    return TemporaryDirectory(prefix="lowtide-cache-", ignore_cleanup_errors=True)


def _weak_spot(folder: Path) -> Path | None:
    """A path through which another user could change what is loaded from `folder`."""
    if _temporary.cache_info().currsize and folder.is_relative_to(_temporary().name):
        return None  # there is no safer place to go to
    real = folder.resolve()
    for path, status in _statuses(iter([real, *real.parents])):
        is_sticky = path != real and status.st_mode & stat.S_ISVTX  # as in /tmp, only an entry's owner can replace it
        if _is_anothers(status) if is_sticky else others_can_write(status):
            return path
    can_be_entered = real.exists() and _lets_others(real.stat(), stat.S_IXGRP, stat.S_IXOTH)
    return _writable_within(real) if can_be_entered else None


@cache
def _writable_within(folder: Path) -> Path | None:
    paths = (Path(parent, name) for parent, folders, files in os.walk(folder) for name in chain(folders, files))
    return next((path for path, status in _statuses(paths) if others_can_write(status)), None)


def _statuses(paths: Iterator[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    for path in paths:
        with suppress(OSError):  # it is not there yet, or another process has just removed it
            yield path, path.stat()


def _is_anothers(status: os.stat_result) -> bool:
    return os.name == "posix" and status.st_uid not in (0, os.geteuid())


def _lets_others(status: os.stat_result, group: int, others: int) -> bool:
    """Windows has no such bits, and gives each user a temporary folder."""
    if os.name != "posix":
        return False
    return bool(status.st_mode & others or (status.st_mode & group and not _is_own_group(status.st_gid)))


@cache
def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of the same name, and let that group write every new file."""
    import grp
    import pwd

    with suppress(KeyError):
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
        # In a container, root's group is commonly given to users who are not listed in it.
        return number != 0 and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
    return False
