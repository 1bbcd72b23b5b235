"""The cache's files. Whatever goes wrong with one counts as a miss."""

from __future__ import annotations

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowtide.cache.folder import others_can_write, private_folder
from lowtide.cache.keys import key_of
from lowtide.cache.pickles import dumps, loads
from lowtide.compat.caches import caches_are_disabled, write_atomically
from lowtide.compat.symbolic import undisturbed

log = logging.getLogger("lowtide.cache")
# By kind of entry and by what happened, such as ("plan", "hit").
events: Counter[tuple[str, str]] = Counter()

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# A graph can be compiled several times, each time under other conditions on its sizes.
_MOST_VARIANTS = 8


@dataclass(frozen=True)
class Entry:
    """The place of one trace, plan or kernel. Without a `key` it is always empty."""

    kind: str
    key: str | None = None

    @classmethod
    def of(cls, kind: str, describe: Callable[[], Any]) -> Entry:
        """`describe` gives all that the content depends on, or raises if it cannot."""
        if os.environ.get("LOWTIDE_CACHE") != "0" and not caches_are_disabled():
            with tolerating(kind, "bypassed"):
                return cls(kind, key_of(kind, describe()))
        return cls(kind)

    def variant(self, name: Any) -> Entry:
        return Entry(self.kind, self.key and key_of(self.key, name))

    def load(self, given: Sequence[Any] = ()) -> Any:
        """The content, or None. `given` stand for the objects that were given to `save`."""
        if self.key is None:
            return None
        with tolerating(self.kind, "not read"), undisturbed():
            if not (path := self._path()).exists():
                return None
            with path.open("rb") as file:
                if others_can_write(os.fstat(file.fileno())):
                    raise PermissionError(f"another user can write {path}")
                data = file.read()
            if data[:_CHECKSUM_BYTES] != self._checksum(data[_CHECKSUM_BYTES:]):
                raise OSError(f"{path} is damaged")
            return loads(data[_CHECKSUM_BYTES:], given)
        return None

    def save(self, content: Any, given: Sequence[Any] = ()) -> None:
        if self.key is not None:
            with tolerating(self.kind, "not saved"), undisturbed():
                data = dumps(content, given)
                write_atomically(self._path(), self._checksum(data) + data)

    def save_first(self, variant: Any, others: Sequence[Any]) -> None:
        """Save a list that starts with `variant`. If two ranks race here, one's variant is lost and is made again."""
        self.save([variant, *(each for each in others if each != variant)][:_MOST_VARIANTS])

    def note(self, *, hit: bool) -> None:
        if self.key is not None:
            _note(self.kind, "hit" if hit else "miss", self.key)

    def _path(self) -> Path:
        return private_folder() / "lowtide" / f"{self.key}.{self.kind}"

    def _checksum(self, data: bytes) -> bytes:
        return hashlib.sha256(f"{self.key}".encode() + data).digest()


@contextmanager
def tolerating(kind: str, outcome: str) -> Iterator[None]:
    """Log an error and go on, even under `strict=True`: the result is the same without the cache."""
    try:
        yield
    except Exception as error:
        _note(kind, outcome, f"{type(error).__name__}: {error}")


def _note(kind: str, outcome: str, detail: str) -> None:
    events[kind, outcome] += 1
    log.info("%s %s: %s", kind, outcome, detail)
