#!/usr/bin/env python3
"""Print the table of docs/benchmarks.md: each architecture's peak under eager, `torch.compile` and lowtide.

The peak is the allocator's, in MiB above the weights and inputs. It fails if lowtide's results differ from eager's, or
if its default executor needs more memory than `torch.compile`.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lowtide
from golden.architectures import ARCHITECTURES
from golden.stepping import Stepper, eager_and_float64_results
from lowtide.measure.compare import compare
from lowtide.measure.meter import MIB, working_bytes

PEERS: dict[str, Callable[[Any], Any]] = {"eager": lambda model: model, "torch.compile": torch.compile}
OURS: dict[str, Callable[[Any], Any]] = {
    "lowtide": partial(lowtide.apply_passes, strict=True),
    "lowtide_aten": partial(lowtide.apply_passes, strict=True, executor="aten"),
}
SYSTEMS = PEERS | OURS
# Two compilations of the same plan may differ by a few scalars.
_SLACK_MIB = 16 / 1024


def measure(name: str, systems: list[str], explain: bool) -> tuple[dict[str, float], list[str]]:
    """The peaks, and what is wrong."""
    case, peaks, faults = ARCHITECTURES[name], {}, []
    expected = eager_and_float64_results(case)
    for system in systems:
        torch.compiler.reset()
        step = Stepper(case.build(), SYSTEMS[system])
        results = step.results()
        peaks[system] = working_bytes(step) / MIB
        if system in OURS:
            faults += [f"{name}, {system}: {mismatch}" for mismatch in compare(results, *expected)]
            if explain:
                print(lowtide.explain(step.target, *step.work.args, **step.work.kwargs), end="\n\n", file=sys.stderr)
    if peaks.get("lowtide", 0) > peaks.get("torch.compile", float("inf")) + _SLACK_MIB:
        faults.append(f"{name}: lowtide needs more memory than torch.compile")
    return peaks, faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--explain", action="store_true", help="print lowtide's reports too")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in ARCHITECTURES]:
        parser.error(f"no architecture is named {', '.join(unknown)}; they are {', '.join(ARCHITECTURES)}")

    rows, failed = [], False
    for name in args.names or ARCHITECTURES:
        peaks, faults = measure(name, args.systems, args.explain)
        rows.append({"architecture": name, **peaks})
        failed |= bool(faults)
        print(f"{name}: {', '.join(f'{peak:.1f}' for peak in peaks.values())}", *faults, sep="\n", file=sys.stderr)
    print(f"torch {torch.__version__}, CPU, {torch.get_num_threads()} threads\n")
    print(tabulate(rows, headers="keys", floatfmt=".1f", tablefmt="github"))
    sys.exit(failed)


if __name__ == "__main__":
    main()
