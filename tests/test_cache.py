"""The cache on disk serves what an equal graph got, and nothing else."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.codecache import FxGraphCache
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import lowtide
from lowtide import LowtideWarning, errors, registrations
from lowtide.cache import environment, store
from lowtide.cache.keys import UncacheableError, key_of
from lowtide.capture import backend
from lowtide.execute import generated
from lowtide.policy import changed_policy
from lowtide.search import planner

HIT, MISS = {"trace hit", "plan hit"}, {"trace miss", "plan miss"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWTIDE_CACHE", "1")
    monkeypatch.setattr(store, "private_folder", lambda: tmp_path)
    monkeypatch.setattr(generated, "_shared", {})
    return tmp_path / "lowtide"


def restart():
    """Forget what a new process would not know."""
    torch.compiler.reset()
    generated._shared.clear()
    store.events.clear()


def events():
    return set(map(" ".join, store.events))


def compiled(function, **options):
    restart()
    return lowtide.apply_passes(function, **{"executor": "aten", "strict": True, **options})


def check(function, run, *inputs):
    """`run` gives the outputs, the inputs and the gradients that `function` gives."""

    def results(call):
        args = copy.deepcopy(inputs)
        torch.manual_seed(0)
        output = call(*args)
        if output.requires_grad:
            output.float().square().sum().backward()
        return output, args, [getattr(each, "grad", None) for each in args]

    assert_close(results(run), results(function))


def first_step(function, *inputs, **options):
    """What the cache does in a new process's first step, which must be right."""
    check(function, compiled(function, **options), *inputs)
    return events()


def weights(*shape):
    return torch.randn(shape, requires_grad=True)


def head(x, weight, labels):
    return F.cross_entropy(x @ weight.T, labels)


def head_inputs(rows=20):
    return weights(rows, 8), weights(50, 8), torch.randint(50, (rows,))


def simple(x):
    return x.sin() * 2


def test_a_hit_gives_the_same_plan_and_report():
    inputs, reports = head_inputs(), []
    for expected in (MISS, HIT):
        check(head, run := compiled(head, shard_size=8), *inputs)
        assert events() == expected
        reports.append(lowtide.explain(run, *inputs))
    assert "shard" in {each.rule for each in reports[1].rewrites}
    assert str(reports[0]) == str(reports[1])
    assert repr(reports[0].plans[0].graph) == repr(reports[1].plans[0].graph)


def test_kernels_are_loaded_or_else_generated_again(monkeypatch):
    step = partial(first_step, head, *head_inputs(), shard_size=8, executor="inductor")
    assert step() == {*MISS, "kernels miss"}
    lowered = generated.counts["compiled"]
    assert step() == {*HIT, "kernels hit"}
    assert generated.counts["compiled"] == lowered
    with monkeypatch.context() as patch:  # as if Inductor's files were gone
        patch.setattr(FxGraphCache, "iterate_over_candidates", lambda *_: iter(()))
        patch.setattr(FxGraphCache, "_write_to_local_cache", lambda *_: None)
        assert step() == {*HIT, "kernels miss"}


def with_constant(x):
    return x * torch.tensor([1.0, 2.0, 3.0])


def with_dropout(x):
    return checkpoint(lambda y: F.dropout(y.sin(), 0.5).exp(), x, use_reentrant=False)


def with_write_and_view(x):
    with torch.no_grad():
        x.mul_(2)
    return x.cos().T[1:]


@pytest.mark.parametrize("function", [with_constant, with_dropout, with_write_and_view])
def test_constants_draws_writes_and_views_survive(function):
    assert [first_step(function, weights(4, 3)) for _ in range(2)] == [MISS, HIT]


def test_a_scripted_module_hits():
    for expected in (MISS, HIT):
        check(model := nn.Tanh(), compiled(torch.jit.script(model)), weights(3))
        assert events() == expected


def test_a_whole_step_hits():
    def train(prepare):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        def step(x):
            (loss := model(x).sin().sum()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        run = prepare(step)
        return [run(torch.randn(4, 8)) for _ in range(2)], model.state_dict()

    for expected in (MISS, HIT):
        assert_close(train(compiled), train(lambda step: step))
        assert events() == expected


def test_a_loaded_plan_serves_an_unexpected_tangent():
    def two_outputs(x, weight):
        hidden = (x @ weight).tanh()
        return hidden.square().sum(), hidden

    for expected in (MISS, HIT):
        run = compiled(two_outputs, budget="min")
        inputs = weights(4, 64), weights(64, 64)
        check(lambda *args: two_outputs(*args)[1], lambda *args, run=run: run(*args)[1], *inputs)
        assert events() == expected


def test_another_graph_or_input_misses():
    def scaled(by):
        return lambda x: (x * by).reshape(-1) * torch.tensor([by, 1.0]).sum()

    x = weights(4, 4)
    first_step(scaled(2.0), x)
    assert first_step(scaled(2.0), weights(4, 4)) == HIT
    assert first_step(scaled(3.0), x) == MISS
    for other in (weights(4, 5), x.detach(), x.detach().double().requires_grad_(), x.detach().T.requires_grad_()):
        assert first_step(scaled(2.0), other) == MISS


def test_other_options_reuse_the_trace_only():
    first_step(head, *head_inputs())
    assert first_step(head, *head_inputs(), shard_size=4) == {"trace hit", "plan miss"}


def test_a_moved_line_is_reported_where_it_is_now():
    def source_at(line):
        names = {"F": F}
        exec(compile("\n" * line + "f = lambda x, w, y: F.cross_entropy(x @ w.T, y)", "model.py", "exec"), names)
        report = lowtide.explain(compiled(names["f"], shard_size=8), *head_inputs())
        return next(each.source for each in report.rewrites if each.rule == "shard")

    assert [source_at(0), source_at(5)] == ["model.py:1", "model.py:6"]


@pytest.mark.parametrize(
    "setting",
    [partial(torch.autocast, "cpu"), partial(sdpa_kernel, SDPBackend.MATH), torch.no_grad],
    ids=["autocast", "attention", "no_grad"],
)
def test_torchs_settings_are_in_the_key(setting):
    def attention(x):
        return F.scaled_dot_product_attention(x, x, x)

    first_step(attention, x := weights(1, 2, 4, 8))
    with setting():
        compiled(attention)(x)
    assert events() == MISS


def test_edited_source_misses(tmp_path, monkeypatch):
    first_step(simple, weights(3))
    monkeypatch.setattr(environment, "SOURCE", "edited")
    assert first_step(simple, weights(3)) == MISS
    (tmp_path / "package").mkdir()
    (tmp_path / "passes").mkdir()
    (tmp_path / "package" / "passes").symlink_to(tmp_path / "passes")
    digests = {environment.digest_of_source(tmp_path / "package")}
    for text in ("a = 1", "a = 2"):
        (tmp_path / "passes" / "shard.py").write_text(text)
        digests.add(environment.digest_of_source(tmp_path / "package"))
    assert len(digests) == 3


def test_registrations_are_in_the_key(monkeypatch):
    first_step(simple, weights(3))
    monkeypatch.setitem(registrations._registered, "rewrite", lambda: 1)
    assert [first_step(simple, weights(3)) for _ in range(2)] == [MISS, HIT]
    monkeypatch.setitem(registrations._registered, "rewrite", object())
    assert first_step(simple, weights(3)) == {"trace bypassed", "plan bypassed"}


def test_the_policy_is_in_the_key():
    first_step(simple, weights(3))
    with changed_policy(narrow=0.2):
        assert "plan miss" in first_step(simple, weights(3))


def test_guards_that_tracing_added_hold_after_a_hit(monkeypatch):
    """Dynamo does not run decompositions, so it has no guard of its own on what they ask."""
    monkeypatch.setitem(backend.DECOMPOSITIONS, torch.ops.aten.neg.default, lambda x: x * (2 if x.numel() > 4 else 3))

    def steps(*lengths):
        run = compiled(lambda x: -x)
        for length in lengths:
            torch._dynamo.mark_dynamic(x := torch.ones(length), 0)
            assert run(x).tolist() == [2 if length > 4 else 3] * length
        return store.events["trace", "hit"], store.events["trace", "miss"]

    assert steps(5) == (0, 1)
    assert steps(6, 7) == (1, 0)
    assert steps(6, 3) == (1, 1)
    assert steps(4, 8) == (2, 0)


def test_overlapping_inputs_get_their_own_trace():
    def bump(a, b):
        a.add_(1)
        return b * 2

    def step(overlap):
        a, other = torch.zeros(4), torch.zeros(4)
        return compiled(bump)(a, (a if overlap else other).view(4)).tolist(), events()

    assert step(False) == ([0] * 4, MISS)
    for _ in range(2):
        result, seen = step(True)
        assert result == [2] * 4
        assert {"trace miss", "trace not saved"} <= seen


def test_an_edited_backward_of_a_custom_op_is_traced_again():
    @torch.library.custom_op("cache_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    for slope, plan in ((2, "plan miss"), (3, "plan miss"), (3, "plan hit")):
        twice.register_autograd(lambda _, gradient, slope=slope: gradient * slope)
        assert first_step(lambda x: twice(x).sin(), weights(3)) == {"trace bypassed", plan}


def test_python_that_the_graph_only_names_is_traced_again():
    for slope in (2, 3):
        opaque = torch.compiler.allow_in_graph(lambda x, slope=slope: x * slope)
        assert first_step(lambda x, opaque=opaque: opaque(x), weights(3)) == {"trace bypassed", "plan miss"}


def test_a_selective_checkpoint_is_traced_again():
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)

    def function(x):
        return checkpoint(simple, x, use_reentrant=False, context_fn=contexts)

    assert "trace bypassed" in first_step(function, weights(3))


def test_keys_tell_equal_numbers_apart_and_refuse_what_they_cannot_read():
    parts = [1, 1.0, True, "1", (1,), [1], 0.0, -0.0, torch.tensor([1.0]), torch.tensor([2.0]), slice(1), None]
    assert len(set(map(key_of, parts))) == len(parts)
    for part in (object(), simple, [].append, nn.Identity()):
        with pytest.raises(UncacheableError):
            key_of(part)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data.replace(b"\x03sin", b"\x03cos")],
    ids=["truncated", "empty", "altered"],
)
def test_a_damaged_file_is_replaced(damage, folder):
    first_step(simple, weights(3))
    for file in folder.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert {"trace not read", "trace miss"} <= first_step(simple, weights(3))
    assert first_step(simple, weights(3)) == HIT


def test_a_file_under_another_key_is_not_served(folder):
    first, second = store.Entry("plan", "first"), store.Entry("plan", "second")
    first.save("content")
    shutil.copy(folder / "first.plan", folder / "second.plan")
    assert (first.load(), second.load()) == ("content", None)


def test_an_unwritable_folder_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert first_step(simple, weights(3)) == {*MISS, "trace not saved", "plan not saved"}


def test_readers_never_see_half_of_what_others_write(folder):
    """The files are read without `Entry.load`, which would take turns with the writers."""
    path, contents = folder / "shared", [bytes([writer]) * (1 << 20) for writer in range(4)]

    def write_and_read(content):
        for _ in range(20):
            store.write_atomically(path, content)
            assert path.read_bytes() in contents

    with ThreadPoolExecutor(len(contents)) as pool:
        list(pool.map(write_and_read, contents))
    assert list(folder.iterdir()) == [path]


def test_a_failed_search_is_not_kept(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    with monkeypatch.context() as patch:
        patch.setattr(planner.Frontier, "chosen", None)
        with pytest.warns(LowtideWarning, match="planning failed"):
            first_step(simple, weights(3), strict=False)
    assert first_step(simple, weights(3), strict=False) == {"trace hit", "plan miss"}


@pytest.mark.parametrize("switch", ["torch", "lowtide"])
def test_either_switch_turns_it_off(switch, folder, monkeypatch):
    monkeypatch.setenv("LOWTIDE_CACHE", "0" if switch == "lowtide" else "1")
    with torch.compiler.config.patch(force_disable_caches=True) if switch == "torch" else nullcontext():
        assert not first_step(simple, weights(3))
    assert not folder.exists()
