"""lowtide lowers the peak memory of PyTorch training by rewriting its graph."""

from lowtide import versions
from lowtide.errors import BudgetError, LowtideError, LowtideWarning

__all__ = [
    "Accumulated",
    "BudgetError",
    "Fit",
    "LowtideError",
    "LowtideWarning",
    "MismatchError",
    "Report",
    "Truncated",
    "Verification",
    "accumulate",
    "apply_passes",
    "describe_op",
    "explain",
    "fit",
    "plan_offsets",
    "register_pass",
    "register_rewrite",
    "remove_patches",
    "run_passes",
    "to_fx",
    "truncated_backward",
    "unregister",
    "verify",
]

versions.warn_if_untested()
try:
    from lowtide import moved
    from lowtide.api import apply_passes
    from lowtide.capture import hosted_step, offloading, update_room
    from lowtide.checking import MismatchError, Verification, verify
    from lowtide.describing import describe_op
    from lowtide.offsets import plan_offsets
    from lowtide.patching import remove_patches
    from lowtide.report import summary, unmet
    from lowtide.report.explain import explain
    from lowtide.report.report import Report
    from lowtide.rewrites.sites import register_rewrite
    from lowtide.runtime import keeping
    from lowtide.sizing.answer import Fit
    from lowtide.sizing.fit import fit
    from lowtide.stages import register_pass, unregister
    from lowtide.standalone import run_passes, to_fx
    from lowtide.training.accumulate import Accumulated, accumulate
    from lowtide.training.truncate import Truncated, truncated_backward

    moved.keep_old_names()
    offloading.listen()
    hosted_step.listen()
    keeping.listen()
    update_room.listen()
    summary.listen()
    unmet.listen()
except Exception as error:
    if not versions.is_untested():
        raise
    globals().update(versions.stand_ins(set(__all__) - globals().keys(), error))
