"""The host memory that is available to this process."""

import multiprocessing
import sys
from contextlib import suppress
from math import inf
from pathlib import Path

import psutil

_PROC_CGROUP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")

# Per cgroup version: the limit file, the usage file, and the key of the reclaimable
# page cache in memory.stat.
_CGROUP_V2_NAMES = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1_NAMES = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)

# Stacks, allocator arenas and BLAS buffers use address space but little memory.
_USABLE_ADDRESS_FRACTION = 0.5

_DASK_SPILL_FRACTION = 0.6


def get_available_memory() -> int:
    """Return 90% of the bytes available under the tightest memory limit.

    The limits are physical memory, cgroups, address space and the Dask worker's.
    """
    available = psutil.virtual_memory().available
    headrooms = (
        available,
        _get_cgroup_headroom(),
        _USABLE_ADDRESS_FRACTION * get_available_address_space(),
    )
    return int(0.9 * max(min(*headrooms, _get_current_worker_headroom()), 0))


def get_available_address_space() -> float:
    """Return the bytes available under ``ulimit -v`` and ``ulimit -d``."""
    if sys.platform != "linux":
        return inf
    process = psutil.Process()
    limits = {"vms": psutil.RLIMIT_AS, "data": psutil.RLIMIT_DATA}
    headrooms = [
        limit - getattr(process.memory_info(), usage_field)
        for usage_field, resource in limits.items()
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY
    ]
    return min(headrooms, default=inf)


def count_sibling_processes() -> int:
    """Count the workers of this process's pool, including itself."""
    if multiprocessing.parent_process() is None:
        return 1
    with suppress(psutil.Error, AttributeError):  # a sibling may exit meanwhile
        commands = [" ".join(p.cmdline()) for p in psutil.Process().parent().children()]
        return max(sum("resource_tracker" not in command for command in commands), 1)
    return 1


def get_worker_headroom(worker: object) -> float:
    """Return the bytes a Dask worker can allocate before it is throttled or killed."""
    limit = worker.memory_manager.memory_limit  # type: ignore[attr-defined]
    if not limit:
        return inf
    used = psutil.Process().memory_info().rss
    return max(_DASK_SPILL_FRACTION * limit - used, (limit - used) / 4)


def _get_current_worker_headroom() -> float:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # not inside a task
            return get_worker_headroom(distributed.get_worker())
    return inf


def _get_cgroup_headroom() -> float:
    """Return the minimum of the available bytes over this cgroup and its ancestors."""
    headroom = inf
    for line in _PROC_CGROUP.read_text().splitlines() if _PROC_CGROUP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file, usage_file, cache_key = (
            _CGROUP_V1_NAMES if controllers else _CGROUP_V2_NAMES
        )
        cgroup = Path(path.lstrip("/"))
        for directory in (
            _CGROUP_ROOT / controllers / p for p in (cgroup, *cgroup.parents)
        ):
            with suppress(OSError, ValueError):  # no such group, or no limit
                available = int((directory / limit_file).read_text())
                if available < 2**60:
                    stats = (directory / "memory.stat").read_text().split()
                    available += int(stats[stats.index(cache_key) + 1])
                    headroom = min(
                        headroom, available - int((directory / usage_file).read_text())
                    )
    return headroom
