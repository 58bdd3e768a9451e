"""Encodes files on a Dask cluster. Workers read the files and the model; only the calling process writes the index.

Wall time is the slowest worker's, so tasks are of bounded cost and go longest first.
"""

import math
import tempfile
import threading
import time
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import psutil
import torch
from distributed import Client, KilledWorker, get_worker, wait

from moonvit3d._utils.console import Advance
from moonvit3d.config import ModelIdentity
from moonvit3d.errors import MediaWarning
from moonvit3d.index.encoding import Estimate, FileResult, Piece, encode_pieces
from moonvit3d.index.parts import join_rows
from moonvit3d.inference.encoder import Encoder
from moonvit3d.media import isolated_decoding
from moonvit3d.sampling import Sampling

_CONNECT_SECONDS, _POLL_SECONDS = 10.0, 1.0
_WARN_SECONDS, _GIVE_UP_SECONDS = 5.0, 300.0  # without any worker
_KEPT = "Finished files are kept; run again to do the rest."
_KILLED = "every worker that was given it died. It may need more memory than they have."
_TASKS_PER_WORKER = 8  # the last task to finish is then at most an eighth of a worker's share
_MAX_TASK_FLOPS = 2e15  # a few seconds on a GPU, which is then the most that a lost worker costs
_MAX_TASK_FILES = 256


@dataclass
class Task:
    pieces: list[Piece]
    flops: float


def make_tasks(estimates: Mapping[str, Estimate], workers: int, *, split_videos: bool) -> list[Task]:
    """Long videos are split where groups begin, and small files are bundled so that they can share batches."""
    target = min(_MAX_TASK_FLOPS, sum(each.flops for each in estimates.values()) / (workers * _TASKS_PER_WORKER))
    tasks, bundle = [], Task([], 0)
    for path, each in estimates.items():
        groups = math.ceil(each.samples / each.frames_per_group)
        if split_videos and each.flops > target and groups > 1:
            step = max(1, int(groups * target / each.flops)) * each.frames_per_group
            segments = (range(first, min(first + step, each.samples)) for first in range(0, each.samples, step))
            tasks += [Task([Piece(path, samples)], each.flops * len(samples) / each.samples) for samples in segments]
            continue
        if not bundle.pieces or bundle.flops + each.flops > target or len(bundle.pieces) == _MAX_TASK_FILES:
            tasks.append(bundle := Task([], 0))
        bundle.pieces.append(Piece(path))
        bundle.flops += each.flops
    return sorted(tasks, key=lambda task: -task.flops)


def encode_on_cluster(
    scheduler: str,
    encoder: Encoder,
    precision: Mapping[str, Any],
    estimates: Mapping[str, Estimate],
    sampling: Sampling,
    advance: Advance,
    busy_seconds: defaultdict[str, float],
) -> Generator[FileResult, None, None]:
    """Yields each file when all of it is done. Adds each worker thread's time to `busy_seconds`."""
    if (model := encoder.model.identity).source is None:
        raise ValueError("Workers load the model by name, but it is saved nowhere. Save it, and load it from there.")
    options = dict(precision, backend=encoder.model.tower.backend, decoder=encoder.decoder, workers=encoder.workers)

    with _connect(scheduler) as client:
        threads = _wait_for_threads(client, scheduler)
        tasks = deque(make_tasks(estimates, threads, split_videos=not sampling.content_aware))
        segments_of = Counter(piece.path for task in tasks for piece in task.pieces)
        done: dict[str, dict[int, FileResult]] = defaultdict(dict)
        running: dict[Any, Task] = {}
        while tasks or running:
            # One task per thread: Dask assigns what it is given at once, and would undo the longest-first order.
            for _ in range(min(len(tasks), _wait_for_threads(client, scheduler) - len(running))):
                task = tasks.popleft()
                running[client.submit(run_task, model, options, task.pieces, sampling, pure=False)] = task
            with suppress(TimeoutError):
                wait(list(running), timeout=_POLL_SECONDS, return_when="FIRST_COMPLETED")

            for future in [future for future in running if future.done()]:
                task = running.pop(future)
                try:
                    results, thread, seconds = future.result()
                    busy_seconds[thread] += seconds
                except KilledWorker:
                    if len(task.pieces) > 1:  # try its files one by one, to find the one to blame
                        tasks.extendleft(Task([piece], task.flops / len(task.pieces)) for piece in task.pieces)
                        continue
                    results = [FileResult(path, failure=f"{path}: {_KILLED}") for path, _ in task.pieces]
                advance(task.flops)
                for (path, samples), result in zip(task.pieces, results, strict=True):
                    done[path][samples.start if samples else 0] = result
                    if len(done[path]) == segments_of[path]:
                        yield _join(done.pop(path))


@contextmanager
def _connect(scheduler: str) -> Iterator[Client]:
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"{scheduler}: no Dask scheduler answers there. Check the address.") from error

    with client, client.as_current():
        try:
            yield client
        except Exception as error:  # what Dask raises depends on the call that meets the loss
            if isinstance(error, CancelledError) or not _answers(client):
                raise ConnectionError(f"{scheduler}: the Dask scheduler was lost. {_KEPT}") from error
            raise


def _answers(client: Client) -> bool:
    with suppress(OSError, AttributeError, RuntimeError):
        return client.status == "running" and client.nthreads() is not None
    return False


def _wait_for_threads(client: Client, scheduler: str) -> int:
    """Gives the number of worker threads, once there are any."""
    start, warned = time.monotonic(), False
    while not (threads := sum(client.nthreads().values())):
        waited = time.monotonic() - start
        if waited > _GIVE_UP_SECONDS:
            raise TimeoutError(f"{scheduler}: has had no workers for {_GIVE_UP_SECONDS:g} s. Start some. {_KEPT}")
        if waited > _WARN_SECONDS and not warned:
            warnings.warn(f"{scheduler}: has no workers. Waiting up to {_GIVE_UP_SECONDS:g} s for one.", stacklevel=1)
            warned = True
        time.sleep(_POLL_SECONDS)
    return int(threads)


def _join(segments: Mapping[int, FileResult]) -> FileResult:
    ordered = [segments[first] for first in sorted(segments)]
    if failed := [each for each in ordered if each.rows is None]:
        return failed[0]
    pieces = [each.rows for each in ordered if each.rows]
    messages = tuple(dict.fromkeys(message for each in ordered for message in each.warnings))
    for message in messages:  # the workers issued them only in their own logs
        warnings.warn(message, MediaWarning, stacklevel=1)
    return FileResult(ordered[0].path, join_rows(pieces, pieces[0].vectors.shape[1]), messages)


# What runs on a worker.

_loading = threading.Lock()


@cache
def _rank_on_host() -> tuple[int, filelock.BaseFileLock]:
    """The lowest number that no living worker on this host has. Its lock is returned so that the cache keeps it."""
    user = psutil.Process().username().replace("\\", "-")  # Windows puts the domain before it
    for rank in count():
        path = Path(tempfile.gettempdir(), f"moonvit3d-worker-{user}-{rank}.lock")
        lock = filelock.FileLock(path, thread_local=False)
        with suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            break
    return rank, lock


def choose_device() -> str:
    gpus = torch.cuda.device_count()
    return f"cuda:{_rank_on_host()[0] % gpus}" if gpus else "cpu"


@lru_cache(maxsize=1)
def load(model: ModelIdentity, **options: Any) -> Encoder:
    """Each worker picks its own device, and its own precision unless one was asked for, so a laptop can drive GPUs."""
    device = "cpu" if options["quantize"] == "int8" or options["backend"] == "cpu" else choose_device()
    encoder = Encoder.from_pretrained(str(model.source), revision=model.revision, device=device, **options)
    if (found := encoder.model.identity).fingerprint != model.fingerprint:
        raise ValueError(f"A worker finds {found} where this machine has {model}. Copy the model there.")
    return encoder


def run_task(
    model: ModelIdentity, options: dict[str, Any], pieces: list[Piece], sampling: Sampling
) -> tuple[list[FileResult], str, float]:
    """The results, the thread that made them, and its seconds."""
    with _loading:
        encoder = load(model, **options)
    if encoder.model.device.type == "cuda":
        torch.cuda.set_device(encoder.model.device)  # Triton launches on the thread's current device

    start = time.perf_counter()
    with isolated_decoding():
        results = list(encode_pieces(encoder, pieces, sampling))
    return results, f"{get_worker().address}/{threading.get_ident()}", time.perf_counter() - start
