"""The stages of the search, and `register_pass`, by which a pass adds itself to them from its own file."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, overload

from lowtide import registrations
from lowtide.compat.threads import process_lock
from lowtide.options import RULES, Options
from lowtide.proposals import Candidate, Context, Pass, Proposal
from lowtide.remarks import Rewrite

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Stage:
    """A `forced` stage runs only under `shard_size`, and then its proposals replace the candidates before it.

    The proposal of a `required` stage is taken whatever it costs, since an option asked for it. Those of a
    `ladder` are slower and slower, so the search stops climbing where that no longer pays. An `enabling` stage
    may raise the peak and the time a little, for a later stage to lower the peak. A stage that `interleaves` moves
    ops between the terms of a loss, so those are folded only after it.
    """

    rule: str
    propose: Pass
    forced: bool = False
    required: bool = False
    ladder: bool = False
    enabling: bool = False
    interleaves: bool = False

    def applies(self, options: Options) -> bool:
        return options.allows(self.rule) and not (self.forced and options.shard_size is None)


# `search/pipeline.py` says what each group is for, and enters the passes whose order matters.
GROUPS: dict[str, list[Stage]] = {"early": [], "branching": [], "late": []}
# The rules that registered themselves, and whether each is a user's.
_registered: dict[str, bool] = {}


def fixed_stages(group: str, *stages: Stage) -> list[Stage]:
    """Enter `stages` at the end of their group. Returns the group's list, which later registrations change."""
    GROUPS[group] += stages
    RULES.extend(dict.fromkeys(stage.rule for stage in stages if not stage.required))
    return GROUPS[group]


@overload
def register_pass(propose: F, /, *, name: str | None = ..., group: str = ..., before: str | None = ...) -> F: ...
@overload
def register_pass(*, name: str | None = ..., group: str = ..., before: str | None = ...) -> Callable[[F], F]: ...
def register_pass(
    propose: Any = None, /, *, name: str | None = None, group: str = "early", before: str | None = None
) -> Any:
    """A decorator that adds `propose(candidate, context)`, which yields `Proposal`s, to every later search.

    Its rule is `name`, by default the function's. `group` is "early", "branching" or "late". It runs ahead of that
    group's fixed stages, or just `before` the rule of that name. docs/extending.md has examples.
    """
    if propose is None:
        return partial(register_pass, name=name, group=group, before=before)
    rule = rule_of(propose, name, "candidate", "context")
    add_stage(Stage(rule, partial(_signed, rule, propose)), propose, group, before)
    return propose


def unregister(rule: str) -> None:
    """Take back a user's rewrite or pass."""
    with process_lock:
        if not _registered.get(rule):
            raise ValueError(f"{rule!r} is not a rule that was registered from outside lowtide")
        for stages in GROUPS.values():
            stages[:] = [stage for stage in stages if stage.rule != rule]
        RULES.remove(rule)
        del _registered[rule]
        registrations.note(f"rule {rule}", None)


def rule_of(function: Any, name: str | None, *parameters: str) -> str:
    """The rule's name, after a check that `function` can be called with `parameters`."""
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise TypeError(f"expected a function of ({', '.join(parameters)}), not {function!r}") from None
    rule = getattr(function, "__name__", None) if name is None else name
    if not isinstance(rule, str) or not rule.isidentifier():
        raise ValueError(f'{rule!r} cannot name a rule: pass an identifier, such as name="my_rewrite"')
    return rule


def add_stage(stage: Stage, function: Any, group: str, before: str | None) -> None:
    """A user's rule replaces an earlier one of its name, so that a notebook's cell can run again."""
    rule, is_a_users = stage.rule, not str(getattr(function, "__module__", "")).startswith("lowtide.")
    with process_lock:
        if group not in GROUPS:
            raise ValueError(f"unknown group {group!r}; the valid ones are {', '.join(GROUPS)}")
        taken = {*RULES, *(each.rule for stages in GROUPS.values() for each in stages)}
        if rule in taken and not _registered.get(rule):
            raise ValueError(f"lowtide has a rule called {rule!r} already: pass another name")
        others = [each.rule for each in GROUPS[group] if each.rule != rule]
        if before is not None and before not in others:
            raise ValueError(f"before={before!r} is not in the {group} group, which has {', '.join(others)}")
        if rule in taken:
            unregister(rule)
        ahead_of = before or next((other for other in others if other not in _registered), None)
        GROUPS[group].insert(others.index(ahead_of) if ahead_of else len(others), stage)
        RULES.append(rule)
        _registered[rule] = is_a_users
        if is_a_users:
            registrations.note(f"rule {rule}", (function, group, before))


def _signed(rule: str, propose: Pass, candidate: Candidate, context: Context) -> Iterator[Proposal]:
    """Every proposal names its rule, since reports and `verify` go by that."""
    for proposal in propose(candidate, context) or ():
        if not isinstance(proposal, Proposal):
            raise TypeError(f"the pass {rule} yielded a {type(proposal).__name__}, not a Proposal")
        is_signed = any(each.rule == rule for each in proposal.rewrites)
        signature = Rewrite(rule, "it rewrote the graph")
        yield proposal if is_signed else replace(proposal, rewrites=[signature, *proposal.rewrites])
