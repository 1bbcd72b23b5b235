"""Bugs to plant in the compiler, to show that the checkers catch them."""

from dataclasses import replace

from lowtide.execute import driver, intrinsics
from lowtide.graph.ownership import Ownership
from lowtide.runtime import runner
from lowtide.search import beam as search


def drop_the_last_shard(monkeypatch):
    def loop_runner(loop, results, body):
        def all_but_a_short_shard(operands, sizes):
            return body(operands, sizes) if sizes[loop.symbol] == loop.rows else None

        return intrinsics.loop_runner(loop, results, all_but_a_short_shard)

    monkeypatch.setattr(driver, "loop_runner", loop_runner)


def start_sums_near_zero(monkeypatch):
    def loop_runner(loop, results, body):
        kinds = tuple(replace(kind, start=1e-6) if kind.start == 0 else kind for kind in loop.results)
        return intrinsics.loop_runner(replace(loop, results=kinds), results, body)

    monkeypatch.setattr(driver, "loop_runner", loop_runner)


def overwrite_live_values(monkeypatch):
    monkeypatch.setattr(Ownership, "can_overwrite", lambda *args, **kwargs: True)
    monkeypatch.setattr(search, "validate", lambda *args: None)
    monkeypatch.setattr(runner, "validate_alone", lambda *args: None)
