"""Limits that the host's free memory does not show."""

import os
from types import SimpleNamespace

import psutil
import pytest

from moonvit3d._utils import memory

GIB = 2**30
JOB = "memory/slurm/uid_7/job_9"


@pytest.mark.parametrize(
    ("membership", "files", "environment", "free"),
    [
        ("0::/", {"memory.max": "max"}, {}, 100),
        ("0::/", {"memory.max": 4 * GIB}, {}, 3),
        ("0::/job/step", {"job/memory.max": 8 * GIB, "job/step/memory.max": "max"}, {}, 7),
        ("0::/job", {"job/memory.max": 8 * GIB, "job/memory.stat": f"anon {3 * GIB}\nfile {4 * GIB}"}, {}, 5),
        ("4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc", {"memory/memory.limit_in_bytes": 4 * GIB}, {}, 3),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, {}, 100),
        ("4:memory:/slurm/uid_7/job_9/step_0\n0::/", {f"{JOB}/memory.limit_in_bytes": 6 * GIB}, {}, 5),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "4096"}, 3),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "2048", "SLURM_CPUS_ON_NODE": "4"}, 7),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "0"}, 100),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, membership, files, environment, free):
    """The host has 100 GiB free, and this process uses 1."""
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GIB))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)

    assert memory.available_bytes() == free * GIB


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_usable_cpus(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert memory.usable_cpus() == expected
