"""DistributedDataParallel and FSDP2. One pair of processes runs all the selected scenarios."""

import sys

import pytest
import torch

from tests.integration import ranks


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    selected = [item.callspec.params["scenario"] for item in request.session.items if item.module is request.module]
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        torch.multiprocessing.spawn(ranks.run, (folder, selected), nprocs=ranks.RANKS)
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks.RANKS)]


@pytest.mark.parametrize("scenario", ranks.SCENARIOS, ids=lambda scenario: "-".join(scenario).replace(" ", "_"))
def test_ranks_stay_in_step_and_match_eager(scenario, outcomes):
    shares = [by_scenario.get(scenario, "not run, since an earlier scenario failed") for by_scenario in outcomes]
    if failures := [share for share in shares if isinstance(share, str)]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert max(shares) < 1 / 3
