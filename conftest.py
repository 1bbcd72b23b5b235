import gc
import os

import pytest
import torch

from golden.table import table

# Tests replace lowtide's internals, which no key of its cache can see. Child processes inherit this.
os.environ["LOWTIDE_CACHE"] = "0"
os.environ["LOWTIDE_QUIET"] = "1"
# Plans, and so the records, are those of the built-in machine.
os.environ["LOWTIDE_CALIBRATION"] = "0"


# The longest of the files whose tests are not marked slow. CI runs them, and `make test` does not.
THOROUGH = {
    *("test_arrivals", "test_checks", "test_columns", "test_entrances", "test_layers", "test_parts"),
    *("test_restructure", "test_shapes", "test_split_rules", "test_streaming", "test_tiles"),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in (item for item in items if item.path.stem in THOROUGH):
        item.add_marker(pytest.mark.thorough)


def pytest_addoption(parser):
    parser.addoption("--without-patches", metavar="MODULE", help="leave out the patches that this module declares")


def pytest_configure(config):
    if module := config.getoption("--without-patches"):
        from lowtide import patching

        patching.PATCHES[:] = [patch for patch in patching.PATCHES if patch.module != module]
        if module.startswith("lowtide.integrations."):  # these declare theirs only when their library is imported
            patching.declare = lambda *_: None


@pytest.fixture(autouse=True)
def fresh_compiler_and_seed():
    """No test inherits another's compiled code, recompilation count or random state."""
    torch.compiler.reset()
    torch.manual_seed(0)
    # Each measured peak starts with a collection, which would otherwise walk all that torch and earlier tests keep.
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    reports = [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]
    if rows := [row for report in reports for name, row in report.user_properties if name == "golden"]:
        terminalreporter.section("golden cases: peak above weights, state and inputs")
        terminalreporter.write_line(table(sorted(rows, key=lambda row: (row["case"], row["executor"]))))
