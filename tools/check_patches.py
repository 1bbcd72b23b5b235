#!/usr/bin/env python3
"""Run each test that docs/patches.md names without its module's patches. It should then fail."""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def records() -> dict[str, str]:
    """Each module's test."""
    rows = re.findall(r"^\| `([\w.]+)` \|.*\| `(\S+)` \|$", (ROOT / "docs/patches.md").read_text(), re.MULTILINE)
    return {f"lowtide.{name}" if "." in name else f"lowtide.capture.patches.{name}": test for name, test in rows}


def first_failure(module: str, test: str) -> str | None:
    command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=no", "--without-patches", module, test]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    return next(iter(re.findall(r"^FAILED (.+?)(?: - .*)?$", printed, re.MULTILINE)), None)


def main(names: list[str]) -> None:
    passed = []
    for module, test in records().items():
        if not names or module.rpartition(".")[2] in names:
            print(f"{module}: {(failure := first_failure(module, test)) or 'nothing fails here'}", flush=True)
            passed += [] if failure else [module]
    sys.exit(bool(passed))


if __name__ == "__main__":
    main(sys.argv[1:])
