"""Algebra that removes a wide tensor altogether, where it is only a product or a tiling of small ones.

reorder_products:  (a @ b) @ c  =  a @ (b @ c),  and likewise for any einsum
                   cat([tile(x), tile(y)], -1) @ w  =  tile(x @ w[:n]) + tile(y @ w[n:])
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from lowtide.graph.ir import Graph, Op, Value
from lowtide.graph.kinds import PRODUCTS_WITH_BIAS, is_low_precision
from lowtide.graph.simplify import escaping, simplified
from lowtide.graph.sizes import evaluate
from lowtide.passes.restructure.common import is_large
from lowtide.passes.restructure.contraction import best_order, emit
from lowtide.passes.restructure.forms import Blocks, Form, NoForm, Product, form_of
from lowtide.policy import policy
from lowtide.proposals import Context, Proposal, summary
from lowtide.target.devices import target_of

# The range of float16 is too small to take its products in another order.
_TYPES = (torch.float32, torch.float64, torch.bfloat16)


class _Found(NamedTuple):
    """An op's form, and the widest tensor that the program makes on the way to it."""

    form: Form
    widest: Value | None


def reorder_products(graph: Graph, context: Context) -> Proposal | None:
    whole = set(escaping(graph))
    while True:
        found, unmade = _forms(graph, whole)
        needed = set(_needed_whole(graph, found, unmade))
        if not needed:
            break
        whole |= needed
    ends = {op: each for op, each in found.items() if op.result not in unmade and not unmade.isdisjoint(op.operands)}
    if not ends:
        return None
    replacements = {op: _computed(op, each.form, context) for op, each in ends.items()}
    widest = dict.fromkeys(each.widest for each in ends.values() if each.widest)
    sites = [(f"{value.describe(graph.sizes)} is never made", value.origin) for value in widest]
    return Proposal(simplified(graph.replacing(replacements)), [summary("reorder_products", sites)])


def _forms(graph: Graph, whole: set[Value]) -> tuple[dict[Op, _Found], set[Value]]:
    """Also the values that need not be made, since they are far larger than their factors."""
    found: dict[Op, _Found] = {}
    unmade: dict[Value, Form] = {}
    for op in (op for op in graph.ops if len(op.values) == 1 and op.operands and op.result.dtype in _TYPES):
        sources = [found[graph.producer[value]].widest for value in op.operands if value in unmade]
        follows = bool(sources) or (is_large(graph, op.result) and _dwarfs(graph, op.result, op.operands))
        tensors = *op.operands, op.result
        if follows and all(x.dtype == op.result.dtype and graph.root(x) not in graph.written for x in tensors):
            with suppress(NoForm):
                made = [*filter(None, sources), *[op.result] * (not op.is_view)]
                found[op] = _Found(form := form_of(op, unmade), max(made, key=graph.nbytes, default=None))
                is_finished = op.target in PRODUCTS_WITH_BIAS or (isinstance(form, Blocks) and form.dim is None)
                is_wide = any(_dwarfs(graph, op.result, _factors(each)) for each in _products(form))
                unmade |= {op.result: form} if is_wide and not is_finished and op.result not in whole else {}
    return found, set(unmade)


def _needed_whole(graph: Graph, found: dict[Op, _Found], unmade: set[Value]) -> Iterator[Value]:
    needed: set[Value] = set()
    for op in (op for op in reversed(graph.ops) if not unmade.isdisjoint(op.operands)):
        is_made = op not in found or op.result not in unmade or op.result in needed
        if is_made and not (op in found and _gains(graph, op, found[op])):
            needed.update(unmade.intersection(op.operands))
        elif is_made and op.target in PRODUCTS_WITH_BIAS:
            needed.update(unmade.intersection(op.args[:1]))
    return iter(needed)


def _gains(graph: Graph, op: Op, found: _Found) -> bool:
    """A plain product of two tensors is left to `contract` and the folds."""
    form, widest = found
    if widest is None or not is_large(graph, widest) or (op.is_view and graph.root(op.result) in escaping(graph)):
        return False
    products, room = _products(form), max(_elements(graph, op.result), _elements(graph, widest) / policy().dwarfing)
    rounds_more = not target_of(op.result.device).is_cpu and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if any(best_order(each, graph.sizes).largest > room or (each.is_summed and rounds_more) for each in products):
        return False
    if isinstance(form, Blocks):
        return not op.is_view and op.name not in ("cat", "clone")
    shared = set.intersection(*(set(factor.indices) for factor in form.factors))
    is_plain = len(form.factors) == 2 and {*form.kept, *shared} == set(form.read)
    return not is_plain and _dwarfs(graph, widest, [op.result, *_factors(form)])


def _computed(op: Op, form: Form, context: Context) -> list[Op]:
    builder, result = context.builder(op.origin), op.result
    assert result.dtype

    def together(blocks: list[Tensor], bias: list[Tensor]) -> Tensor:
        dim = form.dim if isinstance(form, Blocks) else None
        whole = sum(blocks[1:], blocks[0]) if dim is None else torch.cat(blocks, dim)
        return sum(bias, whole).to(result.dtype)

    usual, accurate = _working_types(result)
    blocks = [emit(builder, each, accurate if each.is_summed else usual, accurate) for each in _products(form)]
    new = builder.trace(together, blocks, list(op.args[: op.target in PRODUCTS_WITH_BIAS]))
    makers = {value: each for each in builder.ops for value in each.values}
    owner = new
    while owner in makers and makers[owner].is_view:
        owner = makers[owner].args[0]
    builder.define(result, new if owner in makers and 0 not in new.stride else builder.trace(torch.clone, new))
    return [each.but(checkpointed=op.checkpointed) for each in builder.ops]


def _working_types(result: Value) -> tuple[torch.dtype, torch.dtype]:
    """The usual one, and one that is as accurate as eager's `sum`. A CPU's float32 matmul is not."""
    assert result.dtype
    usual = torch.float32 if is_low_precision(result) else result.dtype
    return usual, torch.float64 if result.dtype is torch.float32 and target_of(result.device).is_cpu else usual


def _products(form: Form) -> tuple[Product, ...]:
    return form.products if isinstance(form, Blocks) else (form,)


def _factors(form: Product) -> list[Value]:
    return [factor.value for factor in form.factors]


def _dwarfs(graph: Graph, value: Value, others: list[Value] | tuple[Value, ...]) -> bool:
    return _elements(graph, value) >= policy().dwarfing * max(_elements(graph, other) for other in others) > 0


def _elements(graph: Graph, value: Value) -> int:
    return evaluate(value.numel, graph.sizes)
