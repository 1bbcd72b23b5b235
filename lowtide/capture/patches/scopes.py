"""Gives traced code its own globals and imports, however its file was loaded.

Dynamo finds an inlined function's globals by importing their `__name__`, and remembers what it got. That is another
module after a second import, or if two files have one name, and none at all for code from `runpy` or `exec`.
"""

from __future__ import annotations

import itertools
import re
import sys
from types import ModuleType
from typing import Any

from torch._dynamo import output_graph
from torch._dynamo.source import AttrSource, DictGetItemSource, GlobalSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables.builder import VariableBuilder

from lowtide.capture.patches.intercept import Reach, intercepts

_NEVER_RELOADED = {"torch", "lowtide", *sys.stdlib_module_names}


class _Scope:
    """Stands for the module of some globals: its attributes are their items."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


@intercepts(InliningInstructionTranslator, "get_globals_source_and_value", Reach.BACKWARD)
def _find_global(find: Any, tx: Any, name: str) -> tuple[Any, Any, Any]:
    title = str(tx.f_globals.get("__name__"))
    module = sys.modules.get(title)
    is_registered = isinstance(module, ModuleType) and vars(module) is tx.f_globals
    if is_registered and _is_never_reloaded(title):
        return find(tx, name)
    source = _alias(tx.output, title, module if is_registered else _Scope(tx.f_globals))
    owner = tx.output.global_scope[source.global_name]
    return owner, VariableBuilder(tx, source)(owner), AttrSource(source, name)


def _alias(output: Any, title: str, owner: Any) -> GlobalSource:
    """A global of the compiled frame that holds `owner`.

    Dynamo tells by its name that a size or a number has changed, so the name is the same in every compilation.
    """
    stem = re.sub(r"\W", "_", title)
    aliases = (f"__scope_{stem}_{number}" for number in itertools.count())
    alias = next(each for each in aliases if vars(output.global_scope.setdefault(each, owner)) is vars(owner))
    output.update_co_names(alias)
    return GlobalSource(alias)


@intercepts(InstructionTranslatorBase, "import_source", Reach.BACKWARD)
def _find_import(find: Any, tx: Any, title: str) -> Any:
    """An `import` inside a function gives what `sys.modules` holds at each call."""
    if _is_never_reloaded(title) or title not in sys.modules:
        return find(tx, title)
    return DictGetItemSource(AttrSource(find(tx, "sys"), "modules"), title)


def _is_never_reloaded(title: str) -> bool:
    return title.partition(".")[0] in _NEVER_RELOADED


@intercepts(output_graph, "uninteresting_files", Reach.BACKWARD)
def _files_left_out_of_stack_traces(files: Any) -> set[str]:
    """Code from `exec` or `python -c` is the user's too."""
    return files() - {"<string>"}
