import pytest

from golden.table import table

ROWS = pytest.StashKey[list]()


@pytest.fixture
def table_rows(request):
    return request.config.stash.setdefault(ROWS, [])


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash.get(ROWS, []):
        terminalreporter.section("golden cases: peak above weights, state and inputs")
        terminalreporter.write_line(table(rows))
