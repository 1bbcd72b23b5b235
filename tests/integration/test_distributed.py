"""DDP, FSDP2 and tensor parallelism. One group of processes of each size runs all its selected scenarios."""

import json
from functools import partial

import pytest
from filelock import FileLock

from tests.integration import ranks, wrappers
from tests.integration.processes import assert_passed, on_ranks

SCENARIOS = ranks.SCENARIOS | {
    "_".join(each).replace(" ", "_"): partial(wrappers.stays_in_step, *each) for each in wrappers.SCENARIOS
}
ON_FOUR = [
    "ddp_hooks_agree_whatever_the_plans",
    "ddp_accumulates_in_mixed_precision",
    "fsdp_accumulates_uneven_batches_in_mixed_precision",
    "fsdp_resumes_from_a_distributed_checkpoint",
    "tensor_parallel",
    "tensor_parallel_inside_fsdp",
]


@pytest.fixture(scope="module")
def failures_on(request, tmp_path_factory, worker_id):
    """The first of pytest's workers to ask starts the processes, and the others read what they left."""
    shared = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    selected = [item.callspec.params for item in request.session.items if item.module is request.module]

    def failures_on(count):
        names = [each["name"] for each in selected if each["count"] == count]
        with FileLock(shared / "ranks.lock"):
            if not (result := shared / f"failures-on-{count}.json").exists():
                failures = on_ranks(count, tmp_path_factory.mktemp("ranks"), {x: SCENARIOS[x] for x in names})
                result.write_text(json.dumps(failures))
        return json.loads(result.read_text())

    return failures_on


@pytest.mark.parametrize(("count", "name"), [*((2, name) for name in SCENARIOS), *((4, name) for name in ON_FOUR)])
def test_ranks_match_eager(count, name, failures_on):
    assert_passed(failures_on(count)[name])
