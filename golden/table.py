"""The table that the golden suite and the recorder print."""

from __future__ import annotations

from tabulate import tabulate

from golden.case import Case
from golden.observe import Observation
from golden.records import Record, current_platform
from lowtide.measure.meter import MIB

Row = dict[str, object]


def row(case: Case, seen: Observation, record: Record | None, failed: bool) -> Row:
    loosely = record is not None and record["platform"] != current_platform(case)
    return {
        "case": case.name,
        "executor": seen.executor,
        "eager MiB": seen.eager_peak / MIB,
        "lowtide": seen.peak / MIB,
        "predicted": seen.predicted / MIB,
        "recorded": record[seen.executor]["peak"] / MIB if record else None,
        "fired": " ".join(seen.fired),
        "refused": " ".join(seen.refused),
        "result": "FAILED" if failed else "ok (other platform)" if loosely else "ok",
    }


def table(rows: list[Row]) -> str:
    return tabulate(rows, headers="keys", floatfmt=".1f", missingval="-")
