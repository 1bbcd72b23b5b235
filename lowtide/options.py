"""The options of `apply_passes` and of the backend, checked as soon as they are given."""

from __future__ import annotations

import difflib
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

EXECUTORS = ("inductor", "aten")
OFFLOADS = ("optimizer", "activations", "gradients", "weights")
# The attribute in which a compiled function has its options.
MARK = "_lowtide_compiled"

# The names that `disable` takes, beside those that each optional stage adds when it is registered.
RULES = ["defer_scale", "lend_weights", "light_calls", "record_output", "short_sums", "skip_rows", "submodules"]
RULES += ["padded_lengths", "tiles", "trace_once"]

_BUDGET_FORMS = (
    'None, "min", "auto", a number of bytes such as 6 << 30 or 6e9, or a size such as "6GiB", "6 GB" or "6g"'
)
_SIZE = re.compile(r"(?P<number>(\d+\.?\d*|\.\d+)(e\+?\d+)?)\s*(?P<prefix>[kmgt]?)(?P<suffix>ib|i|b|bytes?|)")
# Below this a bare number is surely a ratio or a count of gigabytes.
_FEWEST_BARE_BYTES = 1024


@dataclass(frozen=True)
class Options:
    budget: int | Literal["min", "auto"] | None = None
    executor: str = "inductor"
    shard_size: int | None = None
    disable: frozenset[str] = frozenset()
    strict: bool = False
    offload: str | tuple[str, ...] | None = None
    arena: bool = False
    short_sums: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "budget", parse_budget(self.budget))
        object.__setattr__(self, "disable", _rule_names(self.disable))
        _check_choice("executor", self.executor, EXECUTORS)
        is_several = isinstance(self.offload, (list, tuple, set, frozenset))
        kinds: Any = self.offload if is_several else [self.offload]
        for kind in kinds:
            _check_choice("offload", kind, (None, *OFFLOADS))
        if is_several:
            object.__setattr__(self, "offload", tuple(kind for kind in OFFLOADS if kind in kinds))
        for switch in ("strict", "arena", "short_sums", "quiet"):
            _check_choice(switch, getattr(self, switch), (False, True))
        rows = self.shard_size
        if rows is not None:
            if isinstance(rows, bool) or not isinstance(rows, numbers.Integral) or rows < 1:
                raise ValueError(f"shard_size must be a whole number of rows, at least 1, or None; got {rows!r}")
            object.__setattr__(self, "shard_size", int(rows))

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Options:
        """Only here are rules' names checked. A pickle may be loaded before a user's rule in it is registered."""
        known = [field.name for field in fields(cls)]
        for name in given or {}:
            if name not in known:
                raise TypeError(_unknown("option", name, known))
        options = cls(**(given or {}))
        for rule in sorted(options.disable.difference(RULES), key=str):
            raise ValueError(_unknown("pass", rule, RULES))
        return options

    @property
    def has_byte_budget(self) -> bool:
        return isinstance(self.budget, int)

    @property
    def has_limit(self) -> bool:
        """Whether each plan is made for a number of bytes."""
        return self.has_byte_budget or self.budget == "auto"

    def within(self, budget: Any) -> Options:
        """The options of one search. Its budget may be what is left of the user's, which can be nothing."""
        return replace(self, budget=max(budget, _FEWEST_BARE_BYTES) if isinstance(budget, int) else budget, quiet=False)

    def offloads(self, kind: str) -> bool:
        return kind in self.offload if isinstance(self.offload, tuple) else kind == self.offload

    def allows(self, rule: str) -> bool:
        return rule not in self.disable


def parse_budget(budget: Any) -> int | Literal["min", "auto"] | None:
    """`GB` is decimal and `GiB` binary. A bare `g` is binary, as in Docker, Slurm and the JVM."""
    if budget is None:
        return None
    size, has_unit = math.nan, False
    if isinstance(budget, str):
        text = budget.strip().lower().replace("_", "")
        if text == "min":
            return "min"
        if text == "auto":
            return "auto"
        if (match := _SIZE.fullmatch(text)) and (match["prefix"] or not match["suffix"].startswith("i")):
            power = " kmgt".index(match["prefix"] or " ")
            size = float(match["number"]) * (1000 if match["suffix"].startswith("b") else 1024) ** power
            has_unit = bool(match["prefix"] or match["suffix"])
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        size = float(budget)
    if not math.isfinite(size) or size < (1 if has_unit else _FEWEST_BARE_BYTES):
        raise ValueError(f"budget={budget!r} is not a size. It is the total peak, not a ratio: give {_BUDGET_FORMS}")
    return int(size)


def _rule_names(names: Any) -> frozenset[str]:
    if names is None or isinstance(names, str):
        names = [] if names is None else [names]
    if not isinstance(names, Iterable) or isinstance(names, Mapping):
        raise TypeError(f"disable takes a list of pass names, not {names!r}; the names are {', '.join(RULES)}")
    return frozenset(names)


def _check_choice(option: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {option} {value!r}; the valid ones are {', '.join(map(repr, choices))}")


def _unknown(what: str, name: Any, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name), list(known), n=1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown {what} {name!r}{guess}; the valid ones are {', '.join(known)}"
