"""lowtide lowers the peak memory of PyTorch training by rewriting its graph."""

from lowtide import versions
from lowtide.errors import BudgetError, LowtideError, LowtideWarning

__all__ = [
    "Accumulated",
    "BudgetError",
    "LowtideError",
    "LowtideWarning",
    "MismatchError",
    "Report",
    "Truncated",
    "Verification",
    "accumulate",
    "apply_passes",
    "explain",
    "plan_offsets",
    "remove_patches",
    "truncated_backward",
    "verify",
]

versions.warn_if_untested()
try:
    from lowtide import moved
    from lowtide.api import apply_passes
    from lowtide.checking import MismatchError, Verification, verify
    from lowtide.offsets import plan_offsets
    from lowtide.patching import remove_patches
    from lowtide.report.explain import explain
    from lowtide.report.report import Report
    from lowtide.training.accumulate import Accumulated, accumulate
    from lowtide.training.truncate import Truncated, truncated_backward

    moved.keep_old_names()
except Exception as error:
    if not versions.is_untested():
        raise
    globals().update(versions.stand_ins(set(__all__) - globals().keys(), error))
