"""A rewrite adds itself to the search from its own file."""

import os
import subprocess
import sys
import types

import pytest
import torch

import lowtide
from lowtide import registrations
from lowtide.options import RULES
from lowtide.proposals import Proposal
from lowtide.rewrites.sites import Replacement
from lowtide.search.pipeline import BRANCHING, EARLY, LATE
from tests.helpers import assert_same_as_eager, fired

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def only_built_in_rules(monkeypatch):
    monkeypatch.setattr(registrations, "_registered", {})
    built_in = set(RULES)
    yield
    for rule in set(RULES) - built_in:
        lowtide.unregister(rule)


def sum_of_repeats(graph, op, context, error=0):
    maker = graph.producer.get(op.args[0]) if op.target is aten.sum.default else None
    if maker is None or maker.target is not aten.repeat.default:
        return None
    builder, copies = context.builder(op.origin), maker.result.numel // maker.args[0].numel
    builder.define(op.result, builder.trace(lambda x: x.sum() * (copies + error), maker.args[0]))
    return Replacement(builder.ops, "the copies are counted")


def repeated(x):
    return x.repeat(100, 1).sum()


def rules(stages):
    return [stage.rule for stage in stages]


def test_the_projects_own_rewrites_register_in_their_order():
    matmuls = ["fold_gradient", "fold_broadcast", "contract", "weight_gradient"]
    assert rules(EARLY) == ["causal", *matmuls, "shared_heads", "defer_output"]
    assert rules(LATE)[:4] == ["accumulate", "fuse_chain", "widen_late", "mask_runs"]


def test_a_users_rewrite_fires_is_reported_and_can_be_disabled():
    x = torch.rand(8, 64)
    with pytest.raises(ValueError, match="unknown pass 'sum_of_repeats'"):
        lowtide.apply_passes(repeated, disable="sum_of_repeats")
    assert lowtide.register_rewrite(sum_of_repeats) is sum_of_repeats
    report = assert_same_as_eager(repeated, x, executor="aten")
    assert report.rewrites[0].saved > 99 * x.nbytes
    assert "sum_of_repeats" in str(report)
    assert "sum_of_repeats" not in fired(assert_same_as_eager(repeated, x, executor="aten", disable="sum_of_repeats"))
    lowtide.unregister("sum_of_repeats")
    assert "sum_of_repeats" not in fired(assert_same_as_eager(repeated, x, executor="aten"))


def test_verify_blames_a_users_rewrite():
    lowtide.register_rewrite(lambda *args: sum_of_repeats(*args, error=1), name="miscount")
    with pytest.raises(lowtide.MismatchError, match="at fault is 'miscount'"):
        lowtide.verify(lowtide.apply_passes(repeated, executor="aten"), torch.rand(8, 64))


@pytest.mark.parametrize("group", ["early", "branching", "late"])
def test_a_pass_that_signs_nothing_is_reported_by_its_name(group):
    @lowtide.register_pass(group=group)
    def count_copies(candidate, context):
        graph = candidate.graph
        if sites := {op: found.ops for op in graph.ops if (found := sum_of_repeats(graph, op, context))}:
            rewritten = graph.replacing(sites)
            yield Proposal(rewritten.but(ops=[op for op in rewritten.ops if op.name != "repeat"]), [])

    assert "count_copies" in fired(assert_same_as_eager(repeated, torch.rand(8, 64), executor="aten", budget="min"))


def test_placement_and_replacement():
    lowtide.register_rewrite(sum_of_repeats, name="mine")
    assert rules(EARLY)[-2:] == ["mine", "defer_output"]
    lowtide.register_pass(name="mine", group="branching", before="recompute")(lambda candidate, context: ())
    assert rules(BRANCHING).index("mine") + 1 == rules(BRANCHING).index("recompute")
    assert (rules(EARLY).count("mine"), RULES.count("mine")) == (0, 1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"name": "shard"}, "has a rule called 'shard'"),
        ({"name": "contract"}, "has a rule called 'contract'"),
        ({"name": "offload"}, "has a rule called 'offload'"),
        ({}, "'<lambda>' cannot name a rule"),
        ({"name": "mine", "group": "middle"}, "unknown group 'middle'"),
        ({"name": "mine", "before": "shard"}, "not in the early group, which has causal"),
    ],
)
def test_a_bad_registration_changes_nothing(keywords, message):
    before = list(RULES), list(EARLY)
    with pytest.raises(ValueError, match=message):
        lowtide.register_pass(lambda candidate, context: (), **keywords)
    assert before == (RULES, EARLY)


def test_wrong_functions_and_names():
    with pytest.raises(TypeError, match=r"a function of \(candidate, context\)"):
        lowtide.register_pass(sum_of_repeats)
    with pytest.raises(ValueError, match="'contract' is not a rule that was registered from outside"):
        lowtide.unregister("contract")


SOURCE = """
import torch
LIMIT = {limit}
def helper(op):
    return op.name in {{"sum", "mean", "amax", "amin"}} and op.target is not torch.ops.aten.{op}.default and helper
def rewrite(graph, op, context, default={default}):
    return None if any(helper(op) for _ in range(LIMIT)) else settings.factor
"""


def fingerprint_of(limit=1, op="sum", default=0, factor=2):
    settings = types.ModuleType("settings")
    settings.factor = factor
    exec(SOURCE.format(limit=limit, op=op, default=default), names := {"settings": settings})
    lowtide.register_rewrite(names["rewrite"])
    return registrations.fingerprint()


def test_the_fingerprint_follows_everything_that_a_rewrite_names():
    empty, usual = registrations.fingerprint(), fingerprint_of()
    changed = [fingerprint_of(**{name: x}) for name, x in {"limit": 2, "op": "mean", "default": 1, "factor": 3}.items()]
    assert len({None, empty, usual, *changed}) == 7
    assert fingerprint_of() == usual
    assert fingerprint_of(factor=object()) is None

    @lowtide.register_rewrite
    def rewrite(graph, op, context):
        from tests import helpers

        return helpers.SEED

    assert registrations.fingerprint() is None
    lowtide.unregister("rewrite")
    assert registrations.fingerprint() == empty


def test_the_fingerprint_follows_descriptions():
    def described(per_element=1, split="n -> n"):
        lowtide.describe_op(torch.ops.printed.op, pure=True, split=split, flops=lambda x: per_element * x.numel())
        return registrations.fingerprint()

    with torch.library._scoped_library("printed", "FRAGMENT") as library:
        library.define("op(Tensor x) -> Tensor")
        assert len({None, described(), described(), described(per_element=2), described(split="_ -> _")}) == 4


@pytest.mark.slow
def test_the_fingerprint_is_the_same_in_another_process():
    code = "from tests.test_registration import fingerprint_of; print(fingerprint_of())"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == fingerprint_of()
