"""Has Inductor build a damaged file again. By itself, it takes any file of the right name for finished work."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lowtide.compat.caches import write_atomically
from lowtide.compat.threads import wrapped_in_this_thread

# Of a 64-bit ELF file's header: its mark, and the offset, entry size and length of the table that ends the file.
_ELF_HEADER = struct.Struct("=4s36xQ10xHH")


@contextmanager
def rebuilding_damaged_files() -> Iterator[None]:
    from torch._inductor import codecache
    from torch._inductor.output_code import CompiledFxGraph

    with (
        wrapped_in_this_thread(codecache, "write", _write_source),  # type: ignore[arg-type]
        wrapped_in_this_thread(CompiledFxGraph, "write_to_disk", _write_wrapper),
    ):
        yield


def _write_source(write: Callable[..., tuple[str, str]], content: str | bytes, *args: Any, **kwargs: Any) -> Any:
    key, path = write(content, *args, **kwargs)
    _restore(Path(path), content)
    _discard_if_cut_short(Path(path).with_suffix(".so"), key)
    return key, path


def _write_wrapper(write: Callable[[Any], str], graph: Any) -> str:
    path = write(graph)
    _restore(Path(path), graph.source_code)
    return path


def _restore(path: Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    if path.read_bytes().split() != data.split():  # line ends and margins may differ
        write_atomically(path, data)


def _discard_if_cut_short(library: Path, key: str) -> None:
    from torch._inductor.codecache import LOCK_TIMEOUT, get_lock_dir
    from torch.utils._filelock import FileLock

    with suppress(FileNotFoundError):
        if _is_cut_short(library):
            with FileLock(str(Path(get_lock_dir(), f"{key}.lock")), timeout=LOCK_TIMEOUT):  # a linker may be at work
                if _is_cut_short(library):
                    library.unlink()


def _is_cut_short(library: Path) -> bool:
    """Loading such a library may end the process."""
    with library.open("rb") as file:
        header = file.read(_ELF_HEADER.size)
    if len(header) < _ELF_HEADER.size:
        return True
    mark, table, entry, entries = _ELF_HEADER.unpack(header)
    return sys.platform == "linux" and (mark != b"\x7fELF" or library.stat().st_size < table + entry * entries)
