"""What this process may use of the machine, inside whatever container or systemd unit holds it."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_memory(root: Path = Path("/")) -> int:
    room = [psutil.virtual_memory().available]
    for group in _control_groups(root, "memory"):
        for limit_file, usage_file in (("max", "current"), ("limit_in_bytes", "usage_in_bytes")):
            limit, usage = _numbers(group / f"memory.{limit_file}"), _numbers(group / f"memory.{usage_file}")
            if limit and usage:
                room.append(limit[0] - usage[0] + _cached_files(group))
    return max(0, min(room))


def cores(root: Path = Path("/")) -> int:
    counts = [len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1]
    for group in _control_groups(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            match [number for name in files for number in _numbers(group / name)]:
                case [quota, period]:
                    counts.append(quota // period)
    return max(1, min(counts))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup (v1 or v2) and those above it: any of them may hold the limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            for group in (relative, *relative.parents):
                yield root / "sys/fs/cgroup" / controllers / group


def _cached_files(group: Path) -> int:
    """Counts as used, but the kernel gives it back on demand. A model just downloaded is all here."""
    stats = dict(line.split() for line in _text(group / "memory.stat").splitlines())
    return sum(
        int(stats.get(f"total_{name}", stats.get(name, 0))) for name in ("active_file", "inactive_file")
    )


def _numbers(path: Path) -> list[int]:
    """Leaves out `max` and `-1`, which mean no limit."""
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
