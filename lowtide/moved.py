"""The old names of released modules that have moved. Programs import them, and pickles spell them out."""

from __future__ import annotations

import importlib
import sys

from lowtide import offsets, passes

NEW_NAMES = {
    "lowtide.passes.context": "lowtide.proposals",
    "lowtide.passes.place": "lowtide.offsets",
    "lowtide.passes.place.check": "lowtide.offsets.check",
    "lowtide.passes.place.plan": "lowtide.offsets.plan",
    "lowtide.report.record": "lowtide.remarks",
    "lowtide.report.tensors": "lowtide.runtime.tensors",
    "lowtide.sweep": "lowtide.training",
    "lowtide.sweep.accumulate": "lowtide.training.accumulate",
    "lowtide.sweep.truncate": "lowtide.training.truncate",
    "lowtide.verify": "lowtide.checking",
}


def keep_old_names() -> None:
    sys.modules.update({old: importlib.import_module(new) for old, new in NEW_NAMES.items()})
    vars(passes)["place"] = offsets
