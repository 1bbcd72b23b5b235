"""The manual's code runs. A page's `python` blocks make one script; a fragment is fenced as `py` instead."""

import re
import subprocess
import sys

import pytest

from tests.test_manual import PAGES


def script_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    (script := tmp_path / "sample.py").write_text(script_of(page))
    run = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert "LowtideWarning" not in run.stderr
