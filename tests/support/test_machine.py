import pytest

import inputfns as ifn
from inputfns.support import machine
from inputfns.wals import resources

VERSION_2 = {
    "cgroup": "0::/pod/box\n",
    "pod/cpu.max": "50000 100000",
    "pod/box/cpu.max": "max 100000",
    "pod/memory.max": "1000000",
    "pod/box/memory.max": "max",
}
VERSION_1 = {
    "cgroup": "4:memory:/pod/box\n3:cpu,cpuacct:/pod/box\n",
    "cpu/cpu.cfs_quota_us": "-1",
    "cpu/cpu.cfs_period_us": "100000",
    "cpu/pod/box/cpu.cfs_quota_us": "100000",
    "cpu/pod/box/cpu.cfs_period_us": "100000",
    "memory/pod/memory.limit_in_bytes": "1000000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_the_limits_of_a_nested_container_count(tmp_path, monkeypatch, request, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    machine.cpu_quota.cache_clear()
    request.addfinalizer(machine.cpu_quota.cache_clear)
    assert machine.cores() == resources.thread_count() == 1
    with pytest.raises(ifn.InputError, match=r"this machine has 0\.0 GiB"):
        ifn.WALSMatrixFactorization(10_000, 10_000, 64)
