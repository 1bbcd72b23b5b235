"""Traced code sees its own globals, however its file was loaded."""

import importlib.util
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch

import lowtide
from tests.training import compilations, compiled

SOURCE = """
import torch
OFFSETS = torch.full((3,), {offset})
calls = 0

def shifted(x):
    global calls
    calls += 1
    return x + OFFSETS

def count():
    return calls

class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x
    @staticmethod
    def backward(ctx, tangent):
        return tangent * OFFSETS

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.mode = torch.nn.Parameter(torch.ones(3)), None
    def forward(self, x):
        if self.mode is None:
            self.mode = "sum"
        return Doubled.apply(shifted(x) * self.weight).sum()
"""
NAME, ZEROS = "loaded_by_a_test", torch.zeros(3)


@pytest.fixture
def load(tmp_path):
    def by_path(offset, *, registers=True):
        file = tmp_path / f"offset_{offset}.py"
        file.write_text(SOURCE.format(offset=float(offset)))
        spec = importlib.util.spec_from_file_location(NAME, file)
        module = importlib.util.module_from_spec(spec)
        if registers:
            sys.modules[NAME] = module
        spec.loader.exec_module(module)
        return module

    yield by_path
    sys.modules.pop(NAME, None)


def executed(offset, **names):
    exec(SOURCE.format(offset=float(offset)), names)
    return SimpleNamespace(**names)


def assert_uses_offset(code, offset):
    model = compiled(torch.nn.Sequential(code.Layer()))
    for _ in range(2):
        loss = model(ZEROS)
    loss.backward()
    assert type(loss.grad_fn).__name__ == "LowtideBackward"
    assert (loss.item(), model[0].weight.grad[0].item(), code.count()) == (6 * offset, offset**2, 2)


LOADERS = {
    "replaced by another file": lambda load: (load(2), load(3))[0],
    "not registered": lambda load: load(2, registers=False),
    "runpy": lambda load: SimpleNamespace(**runpy.run_path(load(2, registers=False).__file__)),
    "exec": lambda load: executed(2),
    "as cProfile runs a script": lambda load: executed(2, __name__="__main__"),
}


@pytest.mark.parametrize("how", LOADERS)
def test_code_reads_and_writes_its_own_globals(how, load):
    assert_uses_offset(LOADERS[how](load), 2)


def test_a_second_import_has_its_own_globals(load):
    for offset in (2, 3):
        assert_uses_offset(load(offset), offset)


def test_two_files_of_one_name_in_one_graph(load):
    first, second = load(2), load(3)
    difference = compiled(lambda x: second.shifted(x) - first.shifted(x))
    assert difference(ZEROS).tolist() == [1] * 3
    first.OFFSETS = torch.ones(3)
    assert difference(ZEROS).tolist() == [2] * 3


def test_a_counter_in_unregistered_globals_stops_compiling():
    code, before = executed(2), compilations()
    shifted = compiled(code.shifted)
    for _ in range(5):
        shifted(ZEROS)
    assert (code.count(), compilations() - before) == (5, 2)


def test_an_import_inside_a_function_gives_the_latest_module(load):
    @compiled
    def shifted(x):
        from loaded_by_a_test import OFFSETS

        return x + OFFSETS

    for offset in (2, 3):
        load(offset)
        assert shifted(ZEROS).tolist() == [offset] * 3


def test_a_file_may_be_edited_under_a_running_job(load):
    code = load(2)
    with open(code.__file__, "a") as file:
        file.write("def broken(")
    assert_uses_offset(code, 2)


def test_a_report_names_the_lines_of_code_from_exec():
    sources = {each.source for each in lowtide.explain(compiled(executed(2).Layer()), ZEROS).at_peak}
    assert {source.partition(":")[0] for source in sources if source} == {"<string>"}
