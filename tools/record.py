#!/usr/bin/env python3
"""Record the figures of golden cases again. A case that is wrong, and not merely changed, keeps its old file."""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from golden import records
from golden.case import Case
from golden.cases import CASES
from golden.checks import faults
from golden.observe import EXECUTORS, Observer
from golden.table import Row, row, table
from lowtide.target.calibration import SETTING


def record(case: Case, rows: list[Row], explain: bool) -> bool:
    observer, previous = Observer(case), records.load(case)
    observations, sound = [observer.observe(executor) for executor in EXECUTORS], True
    for seen in observations:
        problems = list(faults(case, seen))
        rows.append(row(case, seen, previous, failed=bool(problems)))
        sound = sound and not problems
        for problem in problems:
            print(f"  {seen.executor}: {problem}")
        if explain:
            print(seen.report, end="\n\n")
    if sound:
        records.save(case, records.record_of(case, observations))
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--explain", action="store_true", help="print lowtide's report on each case")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"no case is named {', '.join(unknown)}; the cases are {', '.join(CASES)}")

    os.environ[SETTING] = "0"  # the records are those of the built-in machine
    rows: list[Row] = []
    skipped = []
    for name in args.cases or CASES:
        print(name, flush=True)
        try:
            if not record(CASES[name], rows, args.explain):
                skipped.append(name)
        except Exception:  # one broken case should not cost the others' minutes
            traceback.print_exc()
            skipped.append(name)
    print(table(rows))
    if skipped:
        sys.exit(f"not recorded: {' '.join(skipped)}")


if __name__ == "__main__":
    main()
