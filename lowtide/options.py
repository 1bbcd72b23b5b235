"""The options of `apply_passes` and of the backend, checked as soon as they are given."""

from __future__ import annotations

import difflib
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

EXECUTORS = ("inductor", "aten")

# The names that `disable` takes. These two are parts of other passes; each stage adds its own when it is registered.
RULES = ["defer_scale", "short_sums"]

_BUDGET_FORMS = 'None, "min", a number of bytes such as 6 << 30 or 6e9, or a size such as "6GiB", "6 GB" or "6g"'
_SIZE = re.compile(r"(?P<number>(\d+\.?\d*|\.\d+)(e\+?\d+)?)\s*(?P<prefix>[kmgt]?)(?P<suffix>ib|i|b|bytes?|)")
# Below this a bare number is surely a ratio or a count of gigabytes.
_FEWEST_BARE_BYTES = 1024


@dataclass(frozen=True)
class Options:
    budget: int | Literal["min"] | None = None
    executor: str = "inductor"
    shard_size: int | None = None
    disable: frozenset[str] = frozenset()
    strict: bool = False
    offload: str | None = None
    arena: bool = False
    short_sums: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "budget", parse_budget(self.budget))
        object.__setattr__(self, "disable", _rule_names(self.disable))
        _check_choice("executor", self.executor, EXECUTORS)
        _check_choice("offload", self.offload, (None, "optimizer"))
        _check_choice("strict", self.strict, (False, True))
        _check_choice("arena", self.arena, (False, True))
        _check_choice("short_sums", self.short_sums, (False, True))
        rows = self.shard_size
        if rows is not None:
            if isinstance(rows, bool) or not isinstance(rows, numbers.Integral) or rows < 1:
                raise ValueError(f"shard_size must be a whole number of rows, at least 1, or None; got {rows!r}")
            object.__setattr__(self, "shard_size", int(rows))

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Options:
        known = [field.name for field in fields(cls)]
        for name in given or {}:
            if name not in known:
                raise TypeError(_unknown("option", name, known))
        return cls(**(given or {}))

    @property
    def has_byte_budget(self) -> bool:
        return isinstance(self.budget, int)

    def allows(self, rule: str) -> bool:
        return rule not in self.disable


def parse_budget(budget: Any) -> int | Literal["min"] | None:
    """`GB` is decimal and `GiB` binary. A bare `g` is binary, as in Docker, Slurm and the JVM."""
    if budget is None:
        return None
    size, has_unit = math.nan, False
    if isinstance(budget, str):
        text = budget.strip().lower().replace("_", "")
        if text == "min":
            return "min"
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
    if not isinstance(names, Iterable):
        raise TypeError(f"disable takes a list of pass names, not {names!r}; the names are {', '.join(RULES)}")
    names = list(names)
    for name in names:
        if name not in RULES:
            raise ValueError(_unknown("pass", name, RULES))
    return frozenset(names)


def _check_choice(option: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {option} {value!r}; the valid ones are {', '.join(map(repr, choices))}")


def _unknown(what: str, name: Any, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name), list(known), n=1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown {what} {name!r}{guess}; the valid ones are {', '.join(known)}"
