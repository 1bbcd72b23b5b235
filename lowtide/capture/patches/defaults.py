"""Fills in a lazy default before the trace, so that the second call does not compile again.

    if config.problem_type is None:
        config.problem_type = "regression" if config.labels == 1 else "classification"

The first trace would be guarded on None, and never serve again. If the `if` does nothing else, and nothing has read
the attribute earlier, then setting it at once changes no result.
"""

from __future__ import annotations

import ast
import linecache
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.base import AttributeMutationExisting

from lowtide.capture.patches.intercept import Reach, intercepts, notes, python_object, restart

_CONSTANTS = (str, bool, int, float)


@dataclass
class _Reads:
    count: Counter[str] = field(default_factory=Counter)


@intercepts(InstructionTranslatorBase, "step", Reach.BACKWARD)
def _step(step: Any, tx: Any) -> Any:
    instruction = None if tx.instruction_pointer is None else tx.instructions[tx.instruction_pointer]
    if instruction and instruction.opname == "LOAD_ATTR":
        notes(tx.output, _Reads).count[instruction.argval] += 1
    elif instruction and instruction.opname == "STORE_ATTR" and notes(tx.output, _Reads).count[instruction.argval] == 1:
        _fill_in(tx, instruction.argval, *tx.stack[-2:])
    return step(tx)


def _fill_in(tx: Any, name: str, value: Any, variable: Any) -> None:
    owner = python_object(variable)
    if getattr(owner, "__dict__", {}).get(name, True) is not None or isinstance(owner, type):
        return
    is_outside = isinstance(variable.realize().mutation_type, AttributeMutationExisting)
    if not is_outside or not value.is_python_constant() or type(value.as_python_constant()) not in _CONSTANTS:
        return
    if (tx.lineno, name) in _lazy_defaults("".join(linecache.getlines(tx.f_code.co_filename))):
        setattr(owner, name, value.as_python_constant())
        if vars(owner)[name] is not None:
            restart(tx.output.root_tx, "a lazy default is filled in")


@lru_cache(maxsize=16)
def _lazy_defaults(source: str) -> frozenset[tuple[int, str]]:
    """The line and the attribute of each assignment that is all that an `if x.attribute is None` does."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.If(ast.Compare(ast.Attribute() as left, [ast.Is()], [ast.Constant(None)]), body, []):
                if _only_assigns(body, ast.unparse(left)):
                    found |= {(each.lineno, left.attr) for each in ast.walk(node) if isinstance(each, ast.Assign)}
    return frozenset(found)


def _only_assigns(statements: list[ast.stmt], target: str) -> bool:
    def assigns(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.If):
            return _only_assigns([*statement.body, *statement.orelse], target)
        return isinstance(statement, ast.Assign) and list(map(ast.unparse, statement.targets)) == [target]

    has_effects = any(isinstance(x, (ast.Call, ast.NamedExpr)) for each in statements for x in ast.walk(each))
    return not has_effects and all(map(assigns, statements))
