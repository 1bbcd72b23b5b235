"""A split rule written like an einsum, as users give one for a custom op: `"...k, kn -> ...n"`."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from lowtide.compat.schemas import OpOverload, argument_names, tensor_slots
from lowtide.graph.ir import Op, Value, leaves
from lowtide.graph.ops.record import Combiner, Labels, Signature

# Inside this file one character stands for `...`, so that a term is a sequence of labels.
_ANY, _WHOLE = "*", "_"
_TERM = re.compile(r"[a-zA-Z_]*(\.\.\.)?[a-zA-Z_]*")


@dataclass(frozen=True)
class Terms:
    """An equation by itself, with its terms by position. `summed` are the labels that a result lacks."""

    operands: Sequence[str]
    results: Sequence[str]
    summed: frozenset[str]

    @classmethod
    def parse(cls, text: str, sums: str) -> Terms:
        """Raises `ValueError` unless `sums` names each label that a result lacks."""
        operands, results = _sides(text)
        given = set("".join(operands)) - {_WHOLE}
        if unknown := set("".join(results)) - given - {_WHOLE}:
            raise ValueError(f"in split={text!r}, no argument has {_spelled(unknown)}: write _ for a new dimension")
        lacking = _lacking(operands, results)
        summed = set(re.sub(r"[\s,]", "", sums).replace("...", _ANY))
        if undeclared := lacking - summed:
            raise ValueError(
                f"in split={text!r}, a result lacks {_spelled(undeclared)}. If that result is a plain sum over it, "
                f"pass sums={_spelled(lacking)}; if not, write _ in its place, so that it stays whole"
            )
        if summed - lacking:
            raise ValueError(f"sums={sums!r} names {_spelled(summed - lacking)}, which split={text!r} does not reduce")
        return cls(operands, results, frozenset(summed))

    @property
    def text(self) -> str:
        return f"{', '.join(self.operands)} -> {', '.join(self.results)}".replace(_ANY, "...")

    @property
    def sums(self) -> str:
        return "".join(sorted(self.summed)).replace(_ANY, "...")

    def spelled_out(self, operands: Mapping[int, Sequence[bool]], results: Mapping[int, Sequence[bool]]) -> Terms:
        """For one call, without `...`. It has tensors at these positions, and the flags say where their size is 1."""
        spare = [letter for letter in string.ascii_letters if letter not in self.text]

        def spelled(terms: Sequence[str], at: int, ones: Sequence[bool]) -> str:
            before, has_any, after = (terms[at] if at < len(terms) else _WHOLE * len(ones)).partition(_ANY)
            labels = [*before, *spare[: len(ones) - len(before + after) if has_any else 0][::-1], *after]
            if len(labels) != len(ones):
                raise ValueError(f"in split={self.text!r}, the term at {at} stands for {len(ones)} dimensions")
            return "".join(_WHOLE if is_one else label for label, is_one in zip(labels, ones, strict=True))

        given = [spelled(self.operands, at, ones) for at, ones in operands.items()]
        made = [spelled(self.results, at, ones) for at, ones in results.items()]
        allowed = self.summed | set(spare if _ANY in self.summed else ())
        return Terms(given, made, _lacking(given, made) & allowed)

    def of_gradients(self, outputs: Sequence[int], inputs: Sequence[int]) -> Terms:
        """For a backward that takes the tangents of `outputs` and then all operands, and gives those of `inputs`."""
        given, made = [*(self.results[at] for at in outputs), *self.operands], [self.operands[at] for at in inputs]
        return Terms(given, made, _lacking(given, made))


@dataclass(frozen=True)
class Equation:
    text: str
    operands: dict[str, str]  # by the argument's name
    results: list[str]

    @classmethod
    def parse(cls, target: OpOverload, text: str, sums: str) -> Equation:
        """Raises `ValueError` unless `text` fits the op's schema, and `sums` names each label that a result lacks."""
        operands, results = _sides(text)
        names, returns = tensor_slots(target)
        if not all(returns):
            raise ValueError("it returns something that is not a tensor, so it cannot be split")
        if len(operands) != len(names):
            raise ValueError(f"split={text!r} has {len(operands)} terms for the tensor arguments {', '.join(names)}")
        if len(results) != len(returns):
            raise ValueError(f"split={text!r} has {len(results)} terms for {len(returns)} results")
        Terms.parse(text, sums)
        return cls(text, dict(zip(names, operands, strict=True)), results)

    def __call__(self, op: Op) -> Signature:
        passed = [*zip(argument_names(op.target), op.args, strict=False), *op.kwargs.items()]
        operands = [(self.operands[name], x) for name, given in passed for x in leaves(given) if isinstance(x, Value)]
        terms = self.results * len(op.results) if len(self.results) == 1 else self.results  # one term covers a list
        results = [(term, value) for term, value in zip(terms, op.results, strict=True) if value]
        sizes: dict[object, int] = {}
        labels = [self._labels(op, term, value, sizes) for term, value in (*operands, *results)]
        return Signature(labels[: len(operands)], labels[len(operands) :], Combiner.SUM, ignores_zeros=False)

    def _labels(self, op: Op, term: str, value: Value, sizes: dict[object, int]) -> Labels:
        """`sizes` collects the size of each label. As in broadcasting, `...` is matched from the right."""
        before, has_any, after = term.partition(_ANY)
        spare = value.rank - len(before) - len(after)
        misfit = f"the description of {op.name} does not fit a call: in split={self.text!r},"
        if spare < 0 or (spare and not has_any):
            raise ValueError(f"{misfit} the term {term.replace(_ANY, '...')!r} stands for {value.describe()}")
        labels = [None if label == _WHOLE else label for label in (*before, *range(-spare, 0), *after)]
        for label, size in zip(labels, value.shape, strict=True):
            if label and isinstance(size, int) and size != 1 and sizes.setdefault(label, size) != size:
                name = label if isinstance(label, str) else "..."
                raise ValueError(f"{misfit} {name!r} has the sizes {sizes[label]} and {size}")
        return labels


def _sides(text: str) -> tuple[list[str], list[str]]:
    sides = text.split("->")
    if len(sides) != 2:
        raise ValueError(f'split={text!r} needs one "->" between the arguments and the results')
    operands, results = ([_term(term, text) for term in side.split(",")] for side in sides)
    return operands, results


def _lacking(operands: Sequence[str], results: Sequence[str]) -> frozenset[str]:
    return frozenset(x for x in "".join(operands) if x != _WHOLE and not all(x in term for term in results))


def _term(written: str, text: str) -> str:
    written = "".join(written.split())
    if not _TERM.fullmatch(written):
        raise ValueError(f"in split={text!r}, the term {written!r} may hold only letters, _ and one ...")
    letters = re.findall("[a-zA-Z]", written)
    if len(set(letters)) < len(letters):
        raise ValueError(f"in split={text!r}, the term {written!r} repeats a letter")
    return written.replace("...", _ANY)


def _spelled(labels: Set[str]) -> str:
    return repr("".join(sorted(labels)).replace(_ANY, "..."))
