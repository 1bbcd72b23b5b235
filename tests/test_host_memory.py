"""What "auto" takes the host to have free, under a container's and a process's limits."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from lowtide.hosting import host_memory
from lowtide.hosting.host_memory import available_bytes
from lowtide.measure.meter import MIB

PLENTY = 1 << 40


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    """Writes files that stand for /proc/self and /sys/fs/cgroup."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=PLENTY, total=PLENTY))
    monkeypatch.setattr(host_memory, "_PROCESS", tmp_path)

    def lay_out(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n".replace("MOUNT", str(tmp_path / "groups")))

    return lay_out


@pytest.mark.parametrize("limit", ["memory.max", "memory.high"])
def test_a_limit_above_the_processs_own_group_in_version_2(lay_out, limit):
    lay_out({"cgroup": "0::/job/task", "mountinfo": "30 25 0:26 / MOUNT rw shared:4 - cgroup2 cgroup2 rw"})
    lay_out({f"groups/job/task/{limit}": "max", "groups/job/task/memory.current": MIB})
    assert available_bytes() == PLENTY
    lay_out({f"groups/job/{limit}": 100 * MIB, "groups/job/memory.current": 70 * MIB})
    lay_out({"groups/job/memory.stat": f"anon {40 * MIB}\ninactive_file {20 * MIB}\nactive_file {10 * MIB}"})
    assert available_bytes() == 60 * MIB


def test_a_container_that_sees_only_its_own_group_in_version_1(lay_out):
    mounts = ["37 36 0:33 / /cpu rw - cgroup cgroup rw,cpu", "40 36 0:36 /docker/1f MOUNT ro - cgroup cgroup rw,memory"]
    lay_out({"cgroup": "4:memory:/docker/1f\n1:cpu:/\n0::/", "mountinfo": "\n".join(mounts)})
    lay_out({"groups/memory.limit_in_bytes": 100 * MIB, "groups/memory.usage_in_bytes": 70 * MIB})
    lay_out({"groups/memory.stat": f"total_rss {65 * MIB}\ntotal_inactive_file {5 * MIB}"})
    assert available_bytes() == 35 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these")
@pytest.mark.parametrize(("resource", "usage"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_limit_on_the_process(lay_out, resource, usage):
    process, resource = psutil.Process(), getattr(psutil, resource)
    usual = process.rlimit(resource)
    process.rlimit(resource, (getattr(process.memory_info(), usage) + 512 * MIB, usual[1]))
    try:
        assert available_bytes() == pytest.approx(512 * MIB, rel=0.1)
    finally:
        process.rlimit(resource, usual)
