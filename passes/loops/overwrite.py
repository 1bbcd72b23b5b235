"""In a loop's body, lets the gradient of the logits overwrite the logits.

Inductor would fuse a row's reductions, its lookups and its gradient into one kernel, and such a kernel may not
overwrite its input. So this puts a fence after the reductions, and computes the gradient after it, from the logits and
the reductions' results.
"""

from __future__ import annotations

import torch

from lowtide.graph.intrinsics import fence
from lowtide.graph.ir import Graph, Op, Value, call, substitute
from lowtide.graph.kinds import factors, is_factory, is_pointwise, is_product
from lowtide.graph.recipes import recipe_of
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.sizes import dense_strides

aten = torch.ops.aten


def with_gradients_over_logits(body: Graph) -> Graph:
    for value in dict.fromkeys(body.base(factor) for op in body.ops if is_product(op) for factor in factors(op)):
        recipe = _recipe(body, value)
        if recipe and is_pointwise(maker := recipe[-1]) and _gains(body, recipe):
            renamed: dict[Value, Value] = {}
            *copies, last = (op.copied(renamed) for op in recipe)
            again = [fence(), *copies, last.but(results=(value,))]
            body = _by_rows(without_dead_code(body.replacing({maker: again})), value)
    return body


def _recipe(body: Graph, gradient: Value) -> list[Op]:
    """The wide elementwise ops that end in `gradient`, with their constants. Empty if they cannot all run again."""

    def is_elementwise(value: Value) -> bool:
        op = body.producer[value]
        is_wide = is_pointwise(op) and value.numel == gradient.numel
        return len(op.values) == 1 and (is_wide or op.is_view or (is_factory(op) and not op.operands))

    recipe = recipe_of(body, [gradient], is_elementwise)
    return [] if recipe.is_blocked else recipe.ops


def _gains(body: Graph, recipe: list[Op]) -> bool:
    """Whether a fence would let the recipe's result overwrite a matmul's: all other readers of that come earlier."""
    gradient, end = recipe[-1].result, body.position[recipe[-1]]
    read = {value for op in recipe for value in op.operands if value in body.producer}
    wide = [value for value in read if body.base(value).numel == gradient.numel]
    logits = {body.producer[x] for x in wide if is_product(body.producer[x]) and x.dtype == gradient.dtype}
    others = [(op, value) for value in wide for op in body.users[value] if op not in recipe]
    is_shared = bool(logits) and logits <= body.ancestors(value for _, value in others)
    return is_shared and all(body.position[op] < end for op, _ in others)


def _by_rows(body: Graph, gradient: Value) -> Graph:
    """Make `gradient` row-major like the logits, if all its readers are matmuls, which take either layout."""
    stride = dense_strides(gradient.shape)
    turns = [op for op in body.users[gradient] if op.target is aten.permute.default]
    readers = [op for value in (gradient, *(op.result for op in turns)) for op in body.users[value] if op not in turns]
    if gradient.has_strides(stride) or not all(map(is_product, readers)):
        return body
    renamed = {op.result: op.result.like(stride=tuple(stride[dim] for dim in op.args[1])) for op in turns}
    renamed[gradient] = gradient.like(stride=stride)
    changed = {op: [op.reading(renamed).but(results=substitute(op.results, renamed))] for op in (*turns, *readers)}
    copy = call(aten.clone.default, gradient, memory_format=torch.contiguous_format, result=renamed[gradient])
    maker = body.producer[gradient]
    return body.replacing(changed | {maker: [maker, copy]})
