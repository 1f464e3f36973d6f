"""The cores, memory and disks that this process may use, a container's limits included.

In a container, Python reports the host's cores and memory. The real limits are in Linux's control
groups, whose files are read here in both layouts, version 2 and version 1. A file that is absent
sets no limit, so other systems need no code of their own.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
MOUNTS = Path("/proc/self/mounts")


def cores() -> int:
    """Return how many cores the process can keep busy: those it may run on, within its quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, cpu_quota() or count or 1)


@functools.cache
def cpu_quota() -> int | None:
    """Return how many cores' worth of time the process gets, rounded up, or None for no limit.

    A quota of 150,000 microseconds in each period of 100,000 gives 2.
    """
    quotas = []
    for folder in _groups("cpu"):
        words = _words(folder / "cpu.max")
        words = words or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # or else it says "max", or -1
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=None)


def memory_bytes() -> int | None:
    """Return the machine's memory or the container's limit, whichever is less, if known."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf.
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for folder in _groups("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdecimal()]
    return min(limits, default=None)


@functools.cache
def is_in_memory(folder: str) -> bool:
    """Return whether a folder's files take memory, because it lies on tmpfs or ramfs."""
    words, path = _words(MOUNTS), Path(folder).resolve()
    # Each mount has six words, of which the second is its folder and the third its kind. A later
    # mount on the same folder hides an earlier one.
    kinds = dict(zip(map(Path, words[1::6]), words[2::6], strict=True))
    kind = next((kinds[each] for each in (path, *path.parents) if each in kinds), "")
    return kind in ("tmpfs", "ramfs")


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of the process's control group and those above it, which bind it too."""
    # A line is "id:controllers:path", such as "4:cpu,cpuacct:/job". Version 2 names no controllers,
    # as in "0::/job".
    for line in _words(MEMBERSHIP):
        _, controllers, path = line.split(":", 2) if line.count(":") > 1 else ("", "?", "")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            root = CGROUPS / controller if controllers else CGROUPS
            yield from (root / each for each in (group, *group.parents))


def _words(path: Path) -> list[str]:
    """Return the words of a file, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []
