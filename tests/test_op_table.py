"""The op table agrees with the installed torch."""

from functools import cache

import pytest
import torch

from lowtide.graph.ir import Op, Value
from lowtide.graph.kinds import is_heavy, is_pointwise, is_reduction
from lowtide.graph.ops import Family, Kind, OpInfo, info, info_of
from lowtide.graph.ops.table import ENTRIES
from lowtide.graph.ops.whole import STAYS_WHOLE
from tests.splitting import is_accounted_for

aten = torch.ops.aten

# Ops that are not ATen's, or that only some of the supported versions of torch have.
OPTIONAL = {
    "log_add_exp", "log_sum_exp", "flex_attention", "flex_attention_backward", "_upsample_lanczos2d_aa",
    "_upsample_lanczos2d_aa_backward", "_flash_attention_forward_no_dropout_inplace", "_mm_plus_mm",
    "bounded_ctc_loss", "bounded_ctc_loss_backward", "edit_rows", "edit_rows_backward",
    "direct_convolution", "direct_convolution_backward", "put_tile", "take_tile",
}  # fmt: skip


@cache
def overloads():
    import torch._inductor.decomposition  # it defines Inductor's own ops

    names = [name.replace("::", ".").split(".") for name in torch._C._dispatch_get_all_op_names()]
    own = [(*name, "default")[:3] for name in names if name[0] in ("aten", "prims", "inductor")]
    return [getattr(getattr(getattr(torch.ops, space), name), overload) for space, name, overload in own]


def test_every_entry_names_an_op():
    assert set(ENTRIES) - {op.overloadpacket.__name__ for op in overloads()} <= OPTIONAL


def test_every_core_op_has_a_rule_or_a_reason():
    core = [op for op in overloads() if torch.Tag.core in op.tags]
    assert len(core) > 150
    assert [str(op) for op in core if not is_accounted_for(op)] == []


def test_a_reason_is_given_only_for_an_op_without_a_rule():
    assert set(STAYS_WHOLE) <= {op.overloadpacket.__name__ for op in overloads()}
    assert [name for name in STAYS_WHOLE if name in ENTRIES and ENTRIES[name].split] == []


def test_a_random_op_with_a_dropout_argument_draws_inside():
    """Otherwise `verify` would take attention for a draw, and replay its result instead of computing it."""
    random = [op for op in overloads() if torch.Tag.nondeterministic_seeded in op.tags]
    fused = {op for op in random if {"query", "dropout_p"} <= {each.name for each in op._schema.arguments}}
    assert len(fused) > 5
    assert {op for op in fused if not info_of(op).draws_inside} == {aten._fused_sdp_choice.default}


def test_ops_are_heavy_exactly_if_they_have_flops():
    for name, entry in ENTRIES.items():
        assert (entry.kind in (Kind.PRODUCT, Kind.HEAVY)) == (entry.flops is not None), name


@pytest.mark.parametrize(
    ("op", "fact", "expected"),
    [
        (aten.sin.default, "transcendental", 2),
        (aten.isinf.default, "transcendental", 0),
        (aten.max.dim, "kind", Kind.REDUCTION),
        (aten.max.other, "kind", Kind.POINTWISE),
        (aten.mm.default, "pure", True),
        (aten.add_.Tensor, "pure", False),
        (aten.rand.default, "pure", False),
        (aten.cudnn_batch_norm_backward.default, "family", Family.BATCH_NORM),
        (aten.cudnn_batch_norm_backward.default, "linear", ()),  # its first argument is not the gradient
    ],
    ids=str,
)
def test_facts(op, fact, expected):
    assert getattr(info_of(op), fact) == expected


@pytest.mark.parametrize("name", ["sum", "where", "flash_attention"])
def test_a_custom_op_is_not_known_by_its_name(name):
    with torch.library._scoped_library("op_table", "FRAGMENT") as library:
        library.define(f"{name}(Tensor x) -> Tensor")
        op = Op(getattr(torch.ops.op_table, name).default, (Value("x"),), {}, (Value("y"),))
        assert (op.name, info(op)) == (f"op_table::{name}", OpInfo())
        assert not any(question(op) for question in (is_heavy, is_pointwise, is_reduction))
