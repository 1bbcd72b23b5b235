"""Notices, while Dynamo traces, the code for which an option will not hold."""

from __future__ import annotations

import re
from dataclasses import asdict
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.builder import VariableBuilder

from lowtide.capture.patches.intercept import Reach, fallbacks, intercepts, is_in_our_call
from lowtide.compat.frames import modules_being_called
from lowtide.compat.fsdp import Sharded
from lowtide.errors import warn_once
from lowtide.options import MARK, Options
from lowtide.origins import is_the_users, short_path
from lowtide.units import size_text

# Dynamo's words for the breaks at which no tensor is made: those that are asked for, read a value, branch or print.
_MAKES_NO_TENSOR = re.compile(r"graph_break\(\)|Tensor\.item|Tensor\.tolist|generic_jump|branching|builtin operator")


@intercepts(OutputGraph, "compile_subgraph", Reach.BACKWARD)
def _note_eager_call(compile_subgraph: Any, output: Any, tx: Any, reason: Any, *args: Any, **kwargs: Any) -> Any:
    budget, cause = fallbacks().options.budget, reason.reason.strip().partition("\n")[0]
    is_unknown = reason.graph_break and not _MAKES_NO_TENSOR.search(cause)
    if isinstance(budget, int) and is_unknown and not _is_fsdps(cause):
        frames = [frame for frame in reason.user_stack or () if is_the_users(frame.filename)]
        place = f" at {short_path(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
        fallbacks().lapses.append(
            f"the budget of {size_text(budget)} may not hold, because a call{place} runs between graphs ({cause}). "
            "What it keeps for backward is counted, but its temporaries are not."
        )
    return compile_subgraph(output, tx, reason, *args, **kwargs)


def _is_fsdps(cause: str) -> bool:
    """FSDP2's hooks are breaks too, and the ledger counts what they take."""
    return "torch.compiler.disable" in cause and bool(Sharded(modules_being_called()))


@intercepts(VariableBuilder, "_wrap", Reach.BACKWARD)
def _note_inner_code(wrap: Any, builder: Any, value: Any) -> Any:
    """Compiled code that other compiled code calls is traced with it, under the caller's options."""
    if (inner := _options_of(value)) and (lost := _lost(inner, fallbacks().options)):
        fallbacks().lapses.append(
            f"code that was compiled with {', '.join(lost)} is called by other compiled code, whose options replace "
            "its own. Give them to the caller."
        )
    if issubclass(type(value), torch.jit.ScriptModule):
        fallbacks().lapses.append(
            f"the script {value.original_name} is called by compiled code, which cannot see into it, so it runs "
            "unrewritten. Give it to apply_passes, and call the result in its place."
        )
    return wrap(builder, value)


@torch.compiler.assume_constant_result
def note_foreign_caller() -> None:
    """For compiled code to call when it is traced as part of a larger graph. Dynamo runs this as it traces."""
    if not (is_in_our_call() or torch.compiler.is_exporting()):
        warn_once(
            "torch.compile around",
            "torch.compile traces code that was given to apply_passes, so none of lowtide's rewrites and options apply "
            "to it. Leave torch.compile out.",
        )


def _options_of(value: Any) -> Options | None:
    if type(value) is FunctionType:
        found = vars(value).get(MARK)
    else:
        is_ours = str(type(value).__module__).startswith("lowtide.capture.")
        found = getattr(value, "__dict__", {}).get("options") if is_ours else None
    return found if isinstance(found, Options) else None


def _lost(inner: Options, outer: Options) -> list[str]:
    """The state of an optimizer stays offloaded, whoever steps it."""
    kept = {"quiet", "offload"} if outer.offloads("activations") or not inner.offloads("activations") else {"quiet"}
    usual, present = asdict(Options()), asdict(outer)
    given = {name: value for name, value in asdict(inner).items() if value not in (usual[name], present[name])}
    return [f"{name}={value!r}" for name, value in given.items() if name not in kept]
