"""Under DDP, `backward()` runs between graphs. If the update comes straight after it, the two run together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import FunctoolsPartialVariable
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lowtide.capture.patches.intercept import fallbacks, held, intercepts, python_object
from lowtide.compat.ddp import register_in_our_place
from lowtide.patching import declare_wrapper
from lowtide.runtime.buckets import RULE, backward_and_update
from lowtide.runtime.steps import latest_step

_SILENT = {"PUSH_NULL", "PRECALL", "NOP", "EXTENDED_ARG", "KW_NAMES"}
_NAMES = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_GLOBAL"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}


declare_wrapper(DistributedDataParallel, "register_comm_hook", register_in_our_place, lambda: True)


class _Statement(NamedTuple):
    """A call of a method, whose result is dropped. `owner` are the instructions that load its object."""

    owner: Sequence[Any]
    method: str
    constants: list[Any]


@intercepts(InstructionTranslatorBase, "_load_attr")
def _load_attr(load: Any, tx: Any, name: Any) -> None:
    step = latest_step() if name == "backward" and tx.stack[-1].is_tensor() else None
    is_reduced = step is not None and step.ddp() is not None and not step.has_backward and _follows_a_break(tx)
    if is_reduced and fallbacks().options.allows(RULE) and (optimizer := _updating_next(tx)) is not None:
        tx.push(FunctoolsPartialVariable(held(tx, backward_and_update), [tx.pop(), optimizer], {}))
    else:
        load(tx, name)


def _follows_a_break(tx: Any) -> bool:
    """Then `backward()` would end the graph anyway."""
    tx.stack[-1].realize()
    return any(each.is_tensor and getattr(each.example, "grad_fn", None) for each in tx.output.graphargs)


def _updating_next(tx: Any) -> Any:
    """The optimizer that steps and then drops its gradients, with nothing but schedulers' steps in between."""
    statements = _statements(tx.instructions[tx.instruction_pointer - 1 :])
    backward, step = next(statements, None), next(statements, None)
    if not backward or not step or backward.constants or step.constants or step.method != "step":
        return None
    optimizer = _loaded(tx, step.owner)
    for each in statements if isinstance(python_object(optimizer), Optimizer) else ():
        if each.method == "zero_grad" and _names(each.owner) == _names(step.owner):
            return optimizer if all(each.constants) else None
        if each.method != "step" or not isinstance(python_object(_loaded(tx, each.owner)), LRScheduler):
            break
    return None


def _statements(instructions: Sequence[Any]) -> Iterator[_Statement]:
    """Up to the first that is anything else."""
    loads: list[Any] = []
    constants: list[Any] = []
    is_called = False
    for each in (each for each in instructions if each.opname not in _SILENT):
        if is_called and each.opname == "POP_TOP":
            yield _Statement(loads[:-1], loads[-1].argval, constants)
            loads, constants, is_called = [], [], False
        elif is_called:
            return
        elif (each.opname in _NAMES and not loads) or (each.opname in _ATTRIBUTES and not constants):
            loads.append(each)
        elif each.opname == "LOAD_CONST" and loads:
            constants.append(each.argval)
        elif each.opname.startswith("CALL") and loads and loads[-1].opname in _ATTRIBUTES:
            is_called = True
        else:
            return


def _names(loads: Sequence[Any]) -> list[str]:
    return [each.argval for each in loads]


def _loaded(tx: Any, loads: Sequence[Any]) -> Any:
    depth = len(tx.stack)
    for each in loads:
        getattr(tx, each.opname)(each)
    variable = tx.stack[-1]
    del tx.stack[depth:]
    return variable
