"""Finds the cores and the memory that this process may use, within a container's limits."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Some Windows virtual machines do not report their memory.
_ASSUMED_MEMORY = 4 << 30


def available_cores(root: str) -> int:
    """Return how many cores the process may keep busy. `root` is the folder that holds /proc and /sys."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    settings = [
        *_read_cgroup_settings(root, "", "cpu.max"),
        *_read_cgroup_settings(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    for setting in settings:
        # A group with no limit has the quota "max", or -1.
        with suppress(ValueError):
            quota, period = map(int, setting.split())
            if quota > 0 and period > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def available_memory(root: str) -> int:
    """Return how many bytes the process may use. `root` is the folder that holds /proc and /sys."""
    settings = [
        *_read_cgroup_settings(root, "", "memory.max"),
        # Past this limit, the system stalls the process.
        *_read_cgroup_settings(root, "", "memory.high"),
        *_read_cgroup_settings(root, "memory", "memory.limit_in_bytes"),
    ]
    limits = [int(setting) for setting in settings if setting.isdecimal()]
    return min([_physical_memory(), *limits])


def _read_cgroup_settings(root: str, controller: str, *file_names: str) -> Iterator[str]:
    """Yield the contents of these files, joined by a space, for the process's cgroup and each one above it.

    The controller of cgroup version 2 has the empty name.
    """
    groups = {Path()}
    mounts = {controller}
    with suppress(OSError, ValueError):
        for line in Path(root, "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own_group = Path(path.lstrip("/"))
                groups |= {own_group, *own_group.parents}
                # Controllers that share a hierarchy, as cpu and cpuacct do, may share one folder too.
                mounts.add(controllers)
    for mount in mounts:
        for group in groups:
            folder = Path(root, "sys/fs/cgroup", mount, group)
            with suppress(OSError):
                yield " ".join([(folder / name).read_text().strip() for name in file_names])


def _physical_memory() -> int:
    if sys.platform == "win32":
        import ctypes

        kibibytes = ctypes.c_ulonglong()
        is_known = ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
        return kibibytes.value << 10 if is_known else _ASSUMED_MEMORY
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def is_in_memory(folder: str) -> bool:
    """Whether the folder's file system is held in RAM, as /tmp is on many systems."""
    with suppress(OSError, ValueError):
        type_by_mount_point = {}
        for line in Path("/proc/mounts").read_text().splitlines():
            _, mount_point, type, *_ = line.split()
            type_by_mount_point[mount_point] = type
        path = Path(folder).resolve()
        for ancestor in map(str, (path, *path.parents)):
            if ancestor in type_by_mount_point:
                return type_by_mount_point[ancestor] in ("tmpfs", "ramfs")
    return False
