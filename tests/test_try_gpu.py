"""The command for a real card goes on after a part that fails."""

from tools.try_gpu import Part, run_all


def test_a_failure_or_a_hang_does_not_stop_the_rest(capfd):
    parts = [
        Part("crash", ["-c", "import os; os.abort()"], 600),
        Part("hang", ["-c", "import time; time.sleep(600)"], 0.3),
        Part("last", ["-c", "print('a table')"], 600),
    ]
    assert run_all(parts, 600) == {"crash": "failed", "hang": "ran out of time", "last": "ok"}
    assert "a table" in capfd.readouterr().out
