"""Indexing on a real two-worker Dask cluster on 127.0.0.1."""

import os
import shutil
import signal
import socket
from itertools import pairwise
from unittest.mock import patch

import psutil
import pytest
from distributed import Client, LocalCluster

from helpers import MEDIA, SAMPLE, assert_same_rows, listening_hosts, small_config
from material import footage
from moonvit3d import Encoder, MoonViT3D, Sampling
from moonvit3d.index import build_index, cluster
from moonvit3d.index.tasks import make_tasks
from moonvit3d.index.work import Estimate

SAMPLING = Sampling(fps=7.3, start_seconds=0.4)


@pytest.fixture(scope="module")
def client():
    local_only = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        patch.dict(os.environ),  # Dask sets OMP_NUM_THREADS here, which would change later subprocesses' rounding
        LocalCluster(n_workers=2, threads_per_worker=1, **local_only) as workers,
        Client(workers) as connected,
    ):
        assert listening_hosts(psutil.Process()) == {"127.0.0.1"}
        yield connected


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    for path in (
        SAMPLE,
        footage("bikes.mp4"),
        *(MEDIA / n for n in ("interlaced_mpeg2.ts", "alpha.png", "grey.jpg", "text.mp4")),
    ):
        shutil.copy(path, folder)
    return folder


@pytest.mark.parametrize("sampling", [SAMPLING, Sampling(num_frames=21), Sampling(split_at_cuts=True)], ids=str)
def test_the_rows_equal_a_local_runs(client, library, tmp_path, tiny, sampling):
    local = build_index([library], tmp_path / "local", tiny, sampling)
    report = build_index([library], tmp_path / "cluster", tiny, sampling, scheduler=client.scheduler.address)
    assert_same_rows(tmp_path / "cluster", tmp_path / "local")
    assert report.failures == local.failures != {}
    assert 0 < report.critical_path_seconds < report.work_seconds
    assert list(client.run(lambda: cluster._load.cache_info().misses).values()) == [1, 1]


def test_a_worker_is_killed_midway(client, library, tmp_path, tiny):
    victim, pid = next(iter(client.run(os.getpid).items()))

    def die_in_the_second_task():
        encode, tasks = cluster.encode_jobs, iter(range(1))
        cluster.encode_jobs = lambda *a: (
            os.kill(os.getpid(), signal.SIGKILL) if next(tasks, None) is None else encode(*a)
        )

    client.run(die_in_the_second_task, workers=[victim])
    build_index([library], tmp_path / "cluster", tiny, SAMPLING, scheduler=client.scheduler.address)
    assert pid not in client.run(os.getpid).values()
    build_index([library], tmp_path / "local", tiny, SAMPLING)
    assert_same_rows(tmp_path / "cluster", tmp_path / "local")


def test_tasks_go_longest_first_and_split_where_groups_begin():
    estimates = {"long": Estimate(10_000, samples=4001, frames_per_group=4)} | {
        f"{n}.jpg": Estimate(5) for n in range(300)
    }
    tasks = make_tasks(estimates, workers=4, split_videos=True)
    assert [task.flops for task in tasks] == sorted((task.flops for task in tasks), reverse=True)
    assert tasks[0].flops <= 11_500 / 32
    assert len(tasks) < 40
    segments = sorted((job.samples for task in tasks for job in task.jobs if job.media == "long"), key=min)
    assert (segments[0].start, segments[-1].stop) == (0, 4001)
    assert all(a.stop == b.start and b.start % 4 == 0 for a, b in pairwise(segments))
    assert make_tasks(estimates, workers=4, split_videos=False)[0].flops == 10_000


def test_clusters_that_cannot_work(client, library, tmp_path, tiny, monkeypatch):
    with pytest.raises(ValueError, match="saved nowhere"):
        build_index([library], tmp_path / "a", Encoder(MoonViT3D(small_config())), scheduler=client.scheduler.address)
    with socket.create_server(("127.0.0.1", 0)) as closed_again:
        address = f"tcp://127.0.0.1:{closed_again.getsockname()[1]}"
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.5)
    with pytest.raises(ValueError, match="no Dask scheduler"):
        build_index([library], tmp_path / "b", tiny, scheduler=address)
