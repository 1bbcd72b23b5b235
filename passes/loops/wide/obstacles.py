"""The ops that stop a region, and what the report says about them."""

from __future__ import annotations

from lowtide.compat.schemas import OWN_NAMESPACES, OpOverload
from lowtide.graph.intrinsics import CUT, Loop, OnDemand
from lowtide.graph.ir import Op
from lowtide.graph.kinds import is_reshape
from lowtide.graph.ops import info
from lowtide.passes.loops.opening import can_be_opened
from lowtide.passes.loops.wide.region import Wide
from lowtide.proposals import Context
from lowtide.remarks import Edit


def why_never_split(op: Op) -> str:
    """Empty if there are shapes for which it can be split. A write in place is judged by the op that it replaced."""
    if not isinstance(op.target, OpOverload) or op.writes or op.target.namespace == "lowtide":
        return ""
    if op.is_random:
        return f"{op.name} draws all its random numbers at once"
    if info(op).split or is_reshape(op) or can_be_opened(op.target):
        return ""
    return f"{op.name} cannot be split: {info(op).stays_whole or 'lowtide has no rule for it'}"


def explain_obstacle(region: Wide, context: Context) -> None:
    for op, value in region.obstacles.items():
        tensor = value.describe(region.graph.sizes)
        is_ours = getattr(op.target, "namespace", "") == "lowtide" or info(op).uninitialised
        if is_ours or (op.is_view and not region.graph.users[op.result]):
            continue
        if op.target is CUT and value in op.operands:
            hint = Edit("compute the loss in the same call, and return it")
            context.refuse("shard", f"{tensor} is returned", value.origin, hint)
        elif op.is_random:
            context.refuse("shard", f"{op.name} draws random numbers for all of {tensor} at once", op.origin)
        elif op.target is not CUT and not isinstance(op.target, (Loop, OnDemand)):
            is_custom = isinstance(op.target, OpOverload) and op.target.namespace not in OWN_NAMESPACES
            remedy = "give it one with lowtide.describe_op" if is_custom and not info(op).split else ""
            why = f": {info(op).stays_whole}" if info(op).stays_whole else ""
            context.refuse("shard", f"{op.name} has no rule for a shard of {tensor}{why}", op.origin, remedy)
        else:
            continue
        return
