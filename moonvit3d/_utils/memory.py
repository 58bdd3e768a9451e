"""How much memory this process may still take, and how many CPUs it may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from moonvit3d.errors import MediaError

_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """The least that the host, any cgroup around this process, and its Slurm job leave free."""
    own = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *_cgroup_headroom(own), *_slurm_headroom(own)]))


def usable_cpus() -> int:
    """The least of this process's affinity and the CPU quota, rounded up, of any cgroup around it."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for file in _cgroup_files("cpu", "cpu.max", "cpu.cfs_quota_us"):
        with suppress(OSError, ValueError):  # no such level, or "max"
            quota, *period = file.read_text().split()
            microseconds = period[0] if period else file.with_name("cpu.cfs_period_us").read_text()
            counts.append(math.ceil(int(quota) / int(microseconds)))
    return min(count for count in counts if count > 0)  # version 1 writes -1 for no quota


def _cgroup_files(controller: str, name: str, version_1_name: str) -> Iterator[Path]:
    """A limit may sit on any ancestor: Slurm sets it on the job, and a container may see only the root."""
    lines = os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines() if _MEMBERSHIP.exists() else ["0::/"]
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:  # version 2
                yield _CGROUP_ROOT / level / name
            elif controller in controllers.split(","):
                yield _CGROUP_ROOT / controller / level / version_1_name


def _cgroup_headroom(own_bytes: int) -> Iterator[int]:
    """Other processes in a group count against its limit. The page cache does not, since it can be evicted."""
    for limit_file in _cgroup_files("memory", "memory.max", "memory.limit_in_bytes"):
        try:
            limit = int(limit_file.read_text())
        except (OSError, ValueError):  # no such level, or "max"
            continue

        used = own_bytes
        with suppress(OSError):
            stat = dict(line.split() for line in limit_file.with_name("memory.stat").read_text().splitlines())
            used = max(used, sum(int(stat.get(key, 0)) for key in ("anon", "total_rss")))
        yield limit - used


def _slurm_headroom(own_bytes: int) -> Iterator[int]:
    """Slurm can also enforce a limit by polling, with no cgroup. Its values are MiB, and 0 means no limit."""
    per_node, per_cpu, cpus = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if mebibytes := per_node or per_cpu * cpus:
        yield mebibytes * 2**20 - own_bytes


def require_room_for_tokens(name: str, needed_bytes: int) -> None:
    """Refuse, before any work is done, output that could not be kept."""
    if needed_bytes > (free := available_bytes()):
        raise MediaError(
            f"{name}: keeping the tokens needs {needed_bytes / 1e9:.1f} GB of memory, and "
            f"{free / 1e9:.1f} GB is free. Keep only vectors (--no-tokens, tokens=False), set a budget "
            "(--max-tokens, max_tokens=), or use Encoder.stream."
        )
