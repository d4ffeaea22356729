import pytest

from replica.launch import host

V2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.current": "100",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": "1000",
    "sys/fs/cgroup/pod/memory.current": "900",
    "sys/fs/cgroup/pod/memory.stat": "anon 200\nshmem 400\nactive_file 100\ninactive_file 200",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
}
# In a container, the path names the host's group while only the container's own is mounted.
V1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_active_file 100\ntotal_inactive_file 200",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_containers_limits_count_and_its_file_cache_does_not(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.available_memory(tmp_path) == 400
    assert host.cores(tmp_path) == 1


def test_with_no_limits_it_is_the_machines(tmp_path):
    assert host.available_memory(tmp_path) > 100 << 20
