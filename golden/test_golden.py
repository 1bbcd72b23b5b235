import pytest

from golden import records
from golden.cases import CASES
from golden.checks import failures
from golden.observe import Observer
from golden.table import row


@pytest.fixture(scope="module", params=CASES)
def observer(request):
    return Observer(CASES[request.param])


@pytest.mark.parametrize("executor", ["aten", pytest.param("inductor", marks=pytest.mark.slow)])
def test_case(observer, executor, record_property):
    case = observer.case
    seen, record = observer.observe(executor), records.load(case)
    problems = failures(case, seen, record)
    record_property("golden", row(case, seen, record, failed=bool(problems)))
    if problems:
        pytest.fail("\n".join([*problems, "", str(seen.report)]), pytrace=False)
    if executor == "inductor":  # too slow for the quick tests
        assert all(rule in str(seen.report) for rule in seen.fired)


def test_every_recorded_file_has_its_case():
    assert {path.stem for path in records.FOLDER.glob("*.json")} <= set(CASES)
