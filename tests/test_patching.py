"""Importing lowtide changes nothing in torch, and what its first use changes can be undone."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.variables.builder import VariableBuilder

import lowtide
from lowtide import patching
from lowtide.compat.threads import Switch
from lowtide.lazy.tensor import LazyTensor
from lowtide.measure.reference import in_float64

PROGRAM = """
import inspect, pickle, sys, torch, torch.nn.functional as F
from multiprocessing.reduction import ForkingPickler
from torch._dynamo.variables.builder import VariableBuilder

def code_of_torch():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch" and inspect.ismodule(module):
            classes = {f"{name}.{key}": x for key, x in vars(module).items() if type(x) is not type(torch.ops)
                       and isinstance(x, type) and x.__module__ == name}
            for path, owner in {name: module, **classes}.items():
                found[path] = {key: x for key, x in vars(owner).items() if inspect.isroutine(x) or type(x) is property}
    found["types"] = dict(VariableBuilder._type_dispatch_impl(True))
    found["reducers"] = dict(ForkingPickler._extra_reducers)
    dump = torch._C._dispatch_dump
    names = "_has_compatible_shallow_copy_type", "_local_scalar_dense"
    found["kernels"] = {name: dump(f"aten::{name}") for name in names}
    return found

def changed(before):
    after = code_of_torch()
    return {f"{path}.{key}" for path, old in before.items() for key in {*old, *after[path]}
            if old.get(key) != after[path].get(key)}

def head(x, weight):
    logits = x @ weight.T
    return F.cross_entropy(logits, torch.arange(64)), logits

inputs = torch.randn(64, 8), torch.randn(4096, 8, requires_grad=True)
torch.compile(head, backend="aot_eager")(*inputs)[0].backward()  # torch patches itself when it first compiles
import torch._inductor.compile_fx, torch._inductor.lowering
before = code_of_torch()
import lowtide
assert not changed(before), changed(before)

options = {"executor": "aten", "shard_size": 24, "strict": True}
by_backend = torch.compile(head, backend=lowtide.capture.backend.backend, options=options)
unpickled = pickle.loads(pickle.dumps(lowtide.apply_passes(torch.nn.Linear(8, 2), executor="aten", strict=True)))
for use in (lambda: by_backend(*inputs)[0], lambda: unpickled(inputs[0]).sum(), lambda: by_backend(*inputs)[0]):
    use().backward()
    assert "torch._dynamo.output_graph.OutputGraph.compile_subgraph" in changed(before)
    print("kernels._has_compatible_shallow_copy_type" in changed(before))
    lowtide.remove_patches()
    assert not changed(before), changed(before)
"""


def test_import_changes_nothing_and_removal_restores_everything():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["True", "False", "True"]  # only a lazy output needs the patched kernel


def test_a_step_is_still_one_graph_after_removal():
    weight = torch.ones(3, requires_grad=True)
    step = lowtide.apply_passes(lambda x: (weight * x).sum().backward(), executor="aten", strict=True)
    lowtide.remove_patches()
    step(torch.full((3,), 2.0))
    assert weight.grad.tolist() == [2, 2, 2]
    assert len(lowtide.explain(step, torch.ones(3)).plans) == 1


def test_a_lazy_output_outlives_the_patches():
    def head(x, weight):
        logits = x @ weight.T
        return F.cross_entropy(logits, torch.arange(64)), logits

    x, weight = torch.randn(64, 8), torch.randn(4096, 8, requires_grad=True)
    _, logits = lowtide.apply_passes(head, executor="aten", shard_size=24, strict=True)(x, weight)
    assert isinstance(logits, LazyTensor)
    lowtide.remove_patches()
    holder = torch.empty(0)
    holder.data = logits
    torch.testing.assert_close(holder, x @ weight.T)


def test_removal_keeps_what_another_library_wrapped_around_a_patch():
    owner = SimpleNamespace(name=lambda: "torch")
    with patching.wrapping(owner, "name", lambda original: f"lowtide({original()})", lambda: True):
        ours = owner.name
        owner.name = lambda: f"other({ours()})"
        assert owner.name() == "other(lowtide(torch))"
    assert owner.name() == "other(torch)"


def test_a_failed_installation_leaves_no_patch(monkeypatch):
    lowtide.remove_patches()
    method = torch._dynamo.output_graph.OutputGraph.compile_subgraph
    broken = patching.Patch("broken", patching.Need.COMPILING, lambda: 1 / 0)
    monkeypatch.setattr(patching, "PATCHES", [*patching.PATCHES, broken])
    with pytest.raises(ZeroDivisionError):
        patching.install_patches()
    assert torch._dynamo.output_graph.OutputGraph.compile_subgraph is method


def test_a_switch_is_undone_by_its_last_user():
    events = []

    @Switch
    def switch():
        events.append("on")
        yield
        events.append("off")

    with switch:
        with switch:
            pass
        assert events == ["on"]
    assert events == ["on", "off"]


def test_overlapping_float64_runs_restore_the_default_type():
    has_entered, may_leave = threading.Event(), threading.Event()

    def later():
        with in_float64():
            has_entered.set()
            may_leave.wait(60)

    thread = threading.Thread(target=later)
    with in_float64():
        thread.start()
        has_entered.wait(60)
    during = torch.get_default_dtype()
    may_leave.set()
    thread.join()
    assert (during, torch.get_default_dtype()) == (torch.float64, torch.float32)


def test_a_learning_rate_is_an_input_although_dynamo_compiled_before_the_patches():
    lowtide.remove_patches()
    VariableBuilder._type_dispatch_impl.cache_clear()
    torch.compile(lambda x, scale: x * scale, backend="eager")(torch.ones(1), 2.0)
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer = torch.optim.SGD([weight], lr=0.5)
    step = lowtide.apply_passes(lambda: optimizer.step(), executor="aten", strict=True)
    step()
    optimizer.param_groups[0]["lr"] = 0.25
    with torch.compiler.set_stance("fail_on_recompile"):
        step()
    assert weight.tolist() == [0.25] * 3


def test_each_module_with_patches_has_a_record_that_names_a_test():
    from tools.check_patches import ROOT, records

    assert {patch.module for patch in lowtide.patching.PATCHES if patch.module.startswith("lowtide.")} <= set(records())
    for file, _, name in (test.partition("::") for test in records().values()):
        assert f"def {name.partition('[')[0] or 'test_'}" in (ROOT / file).read_text()
