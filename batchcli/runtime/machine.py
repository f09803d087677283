"""What this process may use of the machine, within a container's limits."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def available_cores(root: str) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for setting in (
        *_cgroup_settings(root, "", "cpu.max"),
        *_cgroup_settings(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ):
        with suppress(ValueError):
            quota, period = map(int, setting.split())
            if quota > 0 < period:
                cores = min(cores, math.ceil(quota / period))
    return cores


def available_memory(root: str) -> int:
    settings = [
        *_cgroup_settings(root, "", "memory.max"),
        # Past this, the system stalls the process.
        *_cgroup_settings(root, "", "memory.high"),
        *_cgroup_settings(root, "memory", "memory.limit_in_bytes"),
    ]
    return min([_physical_memory(), *(int(it) for it in settings if it.isdecimal())])


def _cgroup_settings(root: str, controller: str, *names: str) -> Iterator[str]:
    """Of our own group and each one above it. Version 2 has no name for its controller."""
    groups, mounts = {Path()}, {controller}
    with suppress(OSError, ValueError):
        for line in Path(root, "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
                # Those that share a hierarchy, as cpu and cpuacct do, may have no folder of their own.
                mounts.add(controllers)
    for folder in (Path(root, "sys/fs/cgroup", mount, it) for mount in mounts for it in groups):
        with suppress(OSError):
            yield " ".join([(folder / it).read_text().strip() for it in names])


def _physical_memory() -> int:
    if sys.platform == "win32":
        import ctypes

        kibibytes = ctypes.c_ulonglong()
        # Some virtual machines don't say.
        is_known = ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
        return kibibytes.value << 10 if is_known else 4 << 30
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def is_in_memory(folder: str) -> bool:
    """Whether its file system is held in RAM, as /tmp is on many systems."""
    with suppress(OSError, ValueError):
        mounts = {
            point: type
            for _, point, type, *_ in map(str.split, Path("/proc/mounts").read_text().splitlines())
        }
        path = Path(folder).resolve()
        return next((mounts[str(it)] for it in (path, *path.parents) if str(it) in mounts), "") in (
            "tmpfs",
            "ramfs",
        )
    return False
