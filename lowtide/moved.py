"""The modules that stored results name, and where their classes are now."""

from __future__ import annotations

import importlib
import sys

NEW_NAMES = {
    "lowtide.passes.place.plan": "lowtide.offsets.plan",
    "lowtide.report.record": "lowtide.remarks",
    "lowtide.report.tensors": "lowtide.runtime.tensors",
    "lowtide.sweep.accumulate": "lowtide.training.accumulate",
    "lowtide.sweep.truncate": "lowtide.training.truncate",
    "lowtide.verify": "lowtide.checking",
}


def keep_old_names() -> None:
    sys.modules.update({old: importlib.import_module(new) for old, new in NEW_NAMES.items()})
