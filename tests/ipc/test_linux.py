import os
import tempfile

import pytest

from slipring.ipc.control import Inbox, Outbox
from slipring.ipc.linux import usable_cores, usable_memory
from slipring.ipc.records import Notice
from tests.runs import wait_for


def system(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
            "sys/fs/cgroup/job/cpu.max": "350000 100000\n",
            "sys/fs/cgroup/job/step/memory.max": "1048576\n",
            "sys/fs/cgroup/memory.max": "max\n",
        },
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "50000\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1048576\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_bound_cores_and_memory(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert usable_cores(tmp_path) == 64
    assert (usable_cores(system(tmp_path, files)), usable_memory(tmp_path)) == (3, 2**20)


def test_the_control_socket_has_no_name_and_works_under_a_long_tmpdir(tmp_path, monkeypatch):
    folder = tmp_path / ("long" * 40)
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    inbox = Inbox()
    assert not list(folder.iterdir())
    outbox = Outbox(inbox.address, "collector-0", 2)
    outbox(Notice("caf\udce9"))
    outbox.close()
    assert wait_for(lambda: list(inbox.receive())) == [("collector-0", 2, Notice("caf\\udce9"))]
    inbox.close()
