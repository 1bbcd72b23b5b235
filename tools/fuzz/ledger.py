"""The outcomes of a campaign by seed. With a file, they outlast the process, so that a campaign can be resumed."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from lowtide.options import EXECUTORS, RULES
from tools.fuzz.network import Network
from tools.fuzz.program import WHOLE_STEP


@dataclass(frozen=True)
class Entry:
    seed: int
    executor: str
    step: str
    fault: str | None
    rules: list[str]


class Ledger:
    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        lines = file.read_text().splitlines() if file and file.exists() else []
        self.entries = {entry.seed: entry for entry in (Entry(**json.loads(line)) for line in lines)}

    def add(self, entry: Entry) -> None:
        self.entries[entry.seed] = entry
        if self._file:
            with self._file.open("a") as stream:
                stream.write(json.dumps(asdict(entry)) + "\n")

    def failed(self, seeds: range) -> list[int]:
        return [entry.seed for entry in self._within(seeds) if entry.fault]

    def summary(self, seeds: range) -> str:
        """How many programs ran, and in how many of them each pass fired."""
        entries, failed = self._within(seeds), self.failed(seeds)
        counts = Counter((row, each.executor) for each in entries for row in ("programs", each.step, *each.rules))
        rules = [*RULES, "offload"]
        rows = [
            ("", *EXECUTORS),
            *(
                (row, *(counts[row, name] for name in EXECUTORS))
                for row in ("programs", WHOLE_STEP, Network.step, *rules)
            ),
        ]
        table = [f"{row:<16}" + "".join(f"{cell:>10}" for cell in cells) for row, *cells in rows]
        if untested := [rule for rule in rules if not any(counts[rule, name] for name in EXECUTORS)]:
            table.append(f"untested, since they never fired: {', '.join(untested)}")
        return "\n".join([f"{len(entries)} programs, {len(failed)} failed{f': {failed}' if failed else ''}", *table])

    def _within(self, seeds: range) -> list[Entry]:
        return [entry for seed, entry in sorted(self.entries.items()) if seed in seeds]
