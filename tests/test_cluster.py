"""Indexing on a real two-worker Dask cluster on 127.0.0.1."""

import os
import shutil
import signal
import socket
import threading
from itertools import pairwise
from unittest.mock import patch

import psutil
import pytest
import torch
from distributed import Client, LocalCluster, WorkerPlugin
from PIL import Image

from helpers import K25, MEDIA, SAMPLE, assert_same_rows, indexed_names, listening_hosts, noise, small_config
from material import footage
from moonvit3d import Encoder, MoonViT3D, Sampling
from moonvit3d.index import build_index, cluster
from moonvit3d.index.cluster import make_tasks
from moonvit3d.index.encoding import Estimate

SAMPLING = Sampling(fps=7.3, start_seconds=0.4)
LOCAL_ONLY = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
}


@pytest.fixture(scope="module")
def client():
    with (
        patch.dict(os.environ),  # Dask sets OMP_NUM_THREADS here, which would change later subprocesses' rounding
        LocalCluster(n_workers=2, threads_per_worker=1, **LOCAL_ONLY) as workers,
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
    assert list(client.run(lambda: cluster.load.cache_info().misses).values()) == [1, 1]


def test_workers_take_a_gpu_each_and_the_callers_dtype(client, library, tmp_path):
    def device_among_64_gpus():
        with patch.object(torch.cuda, "device_count", return_value=64):
            return cluster.choose_device()

    assert len(set(client.run(device_among_64_gpus).values())) == 2
    encoder = Encoder.from_pretrained(K25, device="cpu", dtype="bfloat16")
    build_index(library / "grey.jpg", tmp_path / "local", encoder)
    build_index(library / "grey.jpg", tmp_path / "cluster", encoder, scheduler=client.scheduler.address)
    assert_same_rows(tmp_path / "cluster", tmp_path / "local")  # float32 would differ by 1e-3


def test_workers_choose_their_own_precision_unless_one_is_asked_for(client, library, tmp_path, monkeypatch):
    """The caller's machine has fast int8, and the workers have GPUs."""
    monkeypatch.setattr("moonvit3d.model.loading.fastest_cpu_precision", lambda *_: (torch.float32, "int8"))
    sent, submit = [], Client.submit
    monkeypatch.setattr(Client, "submit", lambda *a, **k: sent.append(a[2:4]) or submit(*a, **k))
    for name, options in enumerate([{"quantize": "auto"}, {"quantize": "auto", "dtype": "float32"}]):
        folder, address = tmp_path / str(name), client.scheduler.address
        assert build_index(library / "grey.jpg", folder, K25, scheduler=address, load_options=options).indexed == 1
    (model, automatic), (_, in_float32) = sent
    assert model.quantize == "int8"

    monkeypatch.setattr(cluster, "choose_device", lambda: "cuda:0")
    asked, loaded = [], Encoder.from_pretrained(K25)
    monkeypatch.setattr(Encoder, "from_pretrained", lambda _, **options: asked.append(options) or loaded)
    for options in (automatic, in_float32, automatic | {"quantize": "int8"}):
        cluster.load.__wrapped__(model, **options)
    assert [(each["device"], each["dtype"], each["quantize"]) for each in asked] == [
        ("cuda:0", None, "auto"),
        ("cuda:0", "float32", "auto"),
        ("cpu", None, "int8"),
    ]


def test_a_worker_is_killed_midway(client, library, tmp_path, tiny):
    victim, pid = next(iter(client.run(os.getpid).items()))

    def die_in_the_second_task():
        encode, tasks = cluster.encode_pieces, iter(range(1))
        cluster.encode_pieces = lambda *a: (
            os.kill(os.getpid(), signal.SIGKILL) if next(tasks, None) is None else encode(*a)
        )

    client.run(die_in_the_second_task, workers=[victim])
    build_index([library], tmp_path / "cluster", tiny, SAMPLING, scheduler=client.scheduler.address)
    assert pid not in client.run(os.getpid).values()
    build_index([library], tmp_path / "local", tiny, SAMPLING)
    assert_same_rows(tmp_path / "cluster", tmp_path / "local")


def test_a_file_that_kills_its_workers_fails_alone(client, tmp_path, tiny, monkeypatch):
    class CrashOnOneFile(WorkerPlugin):
        def setup(self, **_):
            from moonvit3d.index import cluster

            encode = cluster.encode_pieces
            cluster.encode_pieces = lambda encoder, pieces, *rest: (
                os.kill(os.getpid(), signal.SIGKILL)
                if any(piece.path.endswith("crash.png") for piece in pieces)
                else encode(encoder, pieces, *rest)
            )

    names = ["a.png", "crash.png", "z.png"]
    for seed, name in enumerate(names):
        Image.fromarray(noise(28, 28, seed=seed)).save(tmp_path / name)
    monkeypatch.setattr(cluster, "_TASKS_PER_WORKER", 0.1)  # one bundle
    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)  # Dask's 3 would cost 8 restarts
    client.register_plugin(CrashOnOneFile(), name="crash")
    report = build_index(tmp_path, tmp_path / "index", tiny, scheduler=client.scheduler.address)
    client.unregister_worker_plugin("crash")
    assert (list(report.failures), indexed_names(tmp_path / "index")) == ([str(tmp_path / "crash.png")], names[::2])


def test_a_cluster_without_workers_says_so_and_a_lost_scheduler_is_named(library, tmp_path, tiny, monkeypatch):
    for name, seconds in {"_WARN_SECONDS": 0, "_POLL_SECONDS": 0.05, "_GIVE_UP_SECONDS": 0.2}.items():
        monkeypatch.setattr(cluster, name, seconds)
    with patch.dict(os.environ), LocalCluster(n_workers=0, **LOCAL_ONLY) as empty:
        address = empty.scheduler_address
        with pytest.warns(UserWarning, match="has no workers"), pytest.raises(TimeoutError, match="Start some"):
            build_index(library, tmp_path, tiny, scheduler=address)

        monkeypatch.setattr(cluster, "_GIVE_UP_SECONDS", 60)
        monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 1)
        monkeypatch.setattr(cluster.warnings, "warn", lambda *_, **__: threading.Thread(target=empty.close).start())
        with pytest.raises(ConnectionError, match="scheduler was lost"):
            build_index(library, tmp_path, tiny, scheduler=address)


def test_tasks_go_longest_first_and_split_where_groups_begin():
    estimates = {"long": Estimate(10_000, samples=4001, frames_per_group=4)} | {
        f"{n}.jpg": Estimate(5) for n in range(300)
    }
    tasks = make_tasks(estimates, workers=4, split_videos=True)
    assert [task.flops for task in tasks] == sorted((task.flops for task in tasks), reverse=True)
    assert tasks[0].flops <= 11_500 / 32
    assert len(tasks) < 40
    segments = sorted((piece.samples for task in tasks for piece in task.pieces if piece.path == "long"), key=min)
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
