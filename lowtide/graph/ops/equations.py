"""A split rule written like an einsum, as users give one for a custom op: `"...k, kn -> ...n"`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from lowtide.compat.schemas import OpOverload, argument_names, tensor_slots
from lowtide.graph.ir import Op, Value, leaves
from lowtide.graph.ops.record import Combiner, Labels, Signature

# Inside this file one character stands for `...`, so that a term is a sequence of labels.
_ANY, _WHOLE = "*", "_"
_TERM = re.compile(r"[a-zA-Z_]*(\.\.\.)?[a-zA-Z_]*")


@dataclass(frozen=True)
class Equation:
    text: str
    operands: dict[str, str]  # by the argument's name
    results: list[str]

    @classmethod
    def parse(cls, target: OpOverload, text: str, sums: str) -> Equation:
        """Raises `ValueError` unless `text` fits the op's schema, and `sums` names each label that a result lacks."""
        sides = text.split("->")
        if len(sides) != 2:
            raise ValueError(f'split={text!r} needs one "->" between the arguments and the results')
        operands, results = ([_term(term, text) for term in side.split(",")] for side in sides)
        names, returns = tensor_slots(target)
        if not all(returns):
            raise ValueError("it returns something that is not a tensor, so it cannot be split")
        if len(operands) != len(names):
            raise ValueError(f"split={text!r} has {len(operands)} terms for the tensor arguments {', '.join(names)}")
        if len(results) != len(returns):
            raise ValueError(f"split={text!r} has {len(results)} terms for {len(returns)} results")
        given = set("".join(operands)) - {_WHOLE}
        if unknown := set("".join(results)) - given - {_WHOLE}:
            raise ValueError(f"in split={text!r}, no argument has {_spelled(unknown)}: write _ for a new dimension")
        lacking = {label for label in given if not all(label in term for term in results)}
        summed = set(re.sub(r"[\s,]", "", sums).replace("...", _ANY))
        if undeclared := lacking - summed:
            raise ValueError(
                f"in split={text!r}, a result lacks {_spelled(undeclared)}. If that result is a plain sum over it, "
                f"pass sums={_spelled(lacking)}; if not, write _ in its place, so that it stays whole"
            )
        if summed - lacking:
            raise ValueError(f"sums={sums!r} names {_spelled(summed - lacking)}, which split={text!r} does not reduce")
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


def _term(written: str, text: str) -> str:
    written = "".join(written.split())
    if not _TERM.fullmatch(written):
        raise ValueError(f"in split={text!r}, the term {written!r} may hold only letters, _ and one ...")
    letters = re.findall("[a-zA-Z]", written)
    if len(set(letters)) < len(letters):
        raise ValueError(f"in split={text!r}, the term {written!r} repeats a letter")
    return written.replace("...", _ANY)


def _spelled(labels: set[str]) -> str:
    return repr("".join(sorted(labels)).replace(_ANY, "..."))
