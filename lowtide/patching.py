"""The table of lowtide's changes to torch.

A module declares its patches when it is imported, which changes nothing. They are installed when lowtide first needs
them, and stay until `remove_patches`. Changes that last only while one graph is traced or compiled are in
`lowtide.compat`.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any

from lowtide.compat.threads import process_lock


class Need(Enum):
    """What a patch is for. A process that never has the need never gets the patch."""

    COMPILING = "compiling"
    BACKEND = "being torch.compile's backend"
    COPIES = "copying compiled modules"
    HOSTING = "tensors on the host"
    MOVING = "seeing a model move to an accelerator"
    LAZY_OUTPUTS = "lazy outputs"
    OFFLOADING = "offloading the state of any optimizer"
    OPTIMIZERS = "knowing when optimizers step"


@dataclass(frozen=True)
class Patch:
    """`applied` gives a context: entering it makes the change, and leaving it undoes the change.

    docs/patches.md has a record for each `module` that declares any.
    """

    name: str
    need: Need
    applied: Callable[[], AbstractContextManager[Any]]
    module: str = ""


PATCHES: list[Patch] = []
_installed: dict[Need, ExitStack] = {}


def declare(name: str, applied: Callable[[], AbstractContextManager[Any]], need: Need = Need.COMPILING) -> None:
    """A patch that an integration declares later is installed at once, if the others for its need are."""
    importing = next(frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "<module>")
    with process_lock:
        PATCHES.append(Patch(name, need, applied, importing.f_globals["__name__"]))
        if need in _installed:
            _installed[need].enter_context(applied())


def declare_wrapper(
    owner: Any, name: str, wrapper: Callable[..., Any], acts: Callable[[], object], need: Need = Need.COMPILING
) -> None:
    """While `acts()` is true, calls of `owner.name` go to `wrapper`, with the original as its first argument."""
    getattr(owner, name)  # if torch has renamed it, the import fails, and not a training step
    declare(f"{owner.__name__}.{name}", functools.partial(wrapping, owner, name, wrapper, acts), need)


def install_patches(need: Need = Need.COMPILING) -> None:
    """Install all the patches for `need`, or none if one fails. It costs one look-up when they are in place."""
    if need in _installed:
        return
    with process_lock, ExitStack() as stack:
        if need not in _installed:
            for patch in (patch for patch in PATCHES if patch.need is need):
                stack.enter_context(patch.applied())
            _installed[need] = stack.pop_all()


def remove_patches() -> None:
    """Undo lowtide's changes to torch. Compiled code stays usable: its next call installs them again."""
    with process_lock:
        while _installed:
            _installed.popitem()[1].close()


@contextmanager
def wrapping(owner: Any, name: str, wrapper: Callable[..., Any], acts: Callable[[], object]) -> Iterator[None]:
    original, own = getattr(owner, name), vars(owner).get(name)

    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if acts() else original(*args, **kwargs)

    setattr(owner, name, dispatch)
    try:
        yield
    finally:
        if vars(owner).get(name) is not dispatch:
            acts = bool  # another library has wrapped ours. Its wrapper stays, and ours only passes calls on.
        elif own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
