"""One line in each library's own trainer logs the same figures, in less memory than that library's lean setting."""

from functools import partial

import pytest

from golden.trainers import JOBS, REPLACED
from lowtide.measure.meter import MIB, working_bytes
from tests.integration.common import unchanged, with_aten

DEPTH = 2


@pytest.mark.parametrize("name", JOBS)
def test_it_logs_the_same_in_less_memory(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job, keeps_switch = JOBS[name], name not in REPLACED
    expected, lean_step = job(unchanged, True, DEPTH)
    theirs = working_bytes(lean_step)
    if not keeps_switch:
        expected, _ = job(unchanged, False, DEPTH)
    log, step = job(partial(with_aten, budget="min"), keeps_switch, DEPTH)
    ours = working_bytes(step)
    print(f"peak: {theirs / MIB:.1f} MiB with the library's switch, {ours / MIB:.1f} with lowtide")
    assert any(expected)
    assert log == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert ours < 0.7 * theirs
