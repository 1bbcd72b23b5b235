"""A report for a terminal."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from tabulate import tabulate

from lowtide.report import tables
from lowtide.report.tables import Table

if TYPE_CHECKING:
    from lowtide.report.report import Report

WIDTH = 120
_TENSORS_SHOWN = 8
_GAP = 2
# These columns hold paths, which are shortened from the left. Other columns are wrapped.
_PATHS = ("where", "module")


def text(report: Report) -> str:
    sections = [
        textwrap.fill(tables.verdict(report), WIDTH),
        _table(tables.summary(report)),
        _table(tables.frontier(report)),
        _table(tables.rewrites(report)) or "Nothing was rewritten.",
        _table(tables.loops(report)),
        _table(tables.refusals(report)),
        _table(tables.tensors(report, _TENSORS_SHOWN)),
        _table(tables.reasons(report)),
        "\n".join(textwrap.fill(sentence, WIDTH) for sentence in report.coverage),
    ]
    return "\n\n".join(filter(None, sections))


def _table(table: Table) -> str:
    if not table.rows:
        return ""
    # tabulate makes a column at least two wider than its header.
    least = [len(header) + 2 for header in table.headers]
    widths = [max(floor, *map(len, cells)) for floor, *cells in zip(least, *table.rows, strict=True)]
    while sum(widths) + _GAP * (len(widths) - 1) > WIDTH:
        is_path = [header in _PATHS for header in table.headers]
        widest = max(range(len(widths)), key=lambda at: widths[at] * (1.25 if is_path[at] else 1))
        widths[widest] -= 1
    rows = [list(map(_fitted, row, table.headers, widths)) for row in table.rows]
    return tabulate(rows, table.headers, disable_numparse=True)


def _fitted(cell: str, header: str, width: int) -> str:
    # no terminal escapes from the user's names
    cell = "".join(letter if letter.isprintable() else " " for letter in cell)
    if header not in _PATHS or len(cell) <= width:
        return textwrap.fill(cell, width)
    tail = cell[3 - width :]
    return "..." + (tail[tail.index("/") :] if "/" in tail else tail.lstrip("."))
