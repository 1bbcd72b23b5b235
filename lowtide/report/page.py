"""A report as HTML. All text from the report goes through `_tag`, which escapes it."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

from lowtide.report import tables
from lowtide.report.chart import COLOURS, chart, frontier_chart
from lowtide.report.tables import Table

if TYPE_CHECKING:
    from lowtide.report.report import Report

_TENSORS_SHOWN = 24
_CODE = ("tensor", "made by", "module", "where")

# Every rule is scoped to one class, so that it does not restyle the notebook around the report.
_STYLE = """
.lowtide { font: 14px/1.45 system-ui, sans-serif; max-width: 1120px; margin: 0 auto }
.lowtide h2 { font-size: 17px; margin: 16px 0 10px }
.lowtide p { margin: 8px 0 }
.lowtide .charts { display: flex; flex-wrap: wrap; gap: 8px 24px }
.lowtide figure { flex: 1 1 380px; max-width: 548px; margin: 0 }
.lowtide figcaption { font-weight: 600 }
.lowtide svg { width: 100%; height: auto; font-size: 11px }
.lowtide svg text { fill: currentColor }
.lowtide .grid { stroke: #8884 }
.lowtide .budget { stroke: #d55e00; stroke-width: 1.5; stroke-dasharray: 5 3 }
.lowtide .key i { display: inline-block; width: 11px; height: 11px; margin: 0 5px 0 14px }
.lowtide .key { text-align: center }
.lowtide .table { overflow-x: auto; margin: 16px 0 }
.lowtide table { border-collapse: collapse; width: 100% }
.lowtide th, .lowtide td { text-align: left; vertical-align: top; padding: 3px 14px 3px 0 }
.lowtide th, .lowtide td:first-child { white-space: nowrap }
.lowtide th { border-bottom: 1px solid #888 }
.lowtide td { border-bottom: 1px solid #8883 }
.lowtide code { font: 12px ui-monospace, monospace; overflow-wrap: anywhere }
.lowtide td:nth-child(2) code { white-space: nowrap }
"""


def page(report: Report) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark"><title>lowtide report</title></head>\n'
        f'<body style="margin: 0 24px 24px">{fragment(report)}</body></html>\n'
    )


def fragment(report: Report) -> str:
    parts = [
        _tag("h2", tables.verdict(report)),
        _charts(report),
        _table(tables.summary(report)),
        f'<div class="charts">{frontier_chart(report.frontier)}</div>' if len(report.frontier) > 1 else "",
        _table(tables.frontier(report)),
        _table(tables.tensors(report, _TENSORS_SHOWN)),
        _table(tables.reasons(report)),
        _table(tables.rewrites(report)) or _tag("p", "Nothing was rewritten."),
        _table(tables.loops(report)),
        _table(tables.refusals(report)),
        *(_tag("p", sentence) for sentence in report.coverage),
    ]
    return f'<div class="lowtide"><style>{_STYLE}</style>\n' + "\n".join(filter(None, parts)) + "\n</div>"


def _charts(report: Report) -> str:
    steps = {title: moments for title, moments in (("before", report.before), ("after", report.after)) if moments}
    peak = max(report.peak_before, report.peak_after)
    # Scale the charts to include the budget, unless it is so high that it would flatten the curves.
    most = max(peak, report.budget) if report.budget and report.budget < 2 * peak else peak
    seconds = max((sum(moment.seconds for moment in moments) for moments in steps.values()), default=0)
    charts = "".join(chart(title, moments, most, seconds, report.budget) for title, moments in steps.items())
    key = "".join(f'<i style="background: {colour}"></i>{kind}' for kind, colour in COLOURS.items())
    return f'<div class="charts">{charts}</div><p class="key">{key}</p>' if steps else ""


def _table(table: Table) -> str:
    def cell(header: str, text: str) -> str:
        return f"<td>{_tag('code', text)}</td>" if header in _CODE else _tag("td", text)

    head = "".join(_tag("th", header) for header in table.headers)
    body = "".join(f"<tr>{''.join(map(cell, table.headers, row))}</tr>" for row in table.rows)
    return f'<div class="table"><table><tr>{head}</tr>{body}</table></div>' if body else ""


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"
