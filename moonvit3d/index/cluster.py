"""Encodes files on a Dask cluster. Workers read the files and the model; only this process writes the index."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from distributed import Client, KilledWorker, as_completed, get_worker

from moonvit3d._utils.progress import Advance
from moonvit3d.checkpoints.identity import ModelIdentity
from moonvit3d.index.parts import Rows
from moonvit3d.index.tasks import Task, make_tasks
from moonvit3d.index.work import Estimate, Job, Outcome, encode_jobs
from moonvit3d.inference.encoder import Encoder
from moonvit3d.model.placement import resolve_dtype
from moonvit3d.sampling import Sampling

_CONNECT_SECONDS, _FIRST_WORKER_SECONDS = 10, 300
_loading = threading.Lock()


@dataclass(frozen=True)
class _LoadOptions:
    """How a worker loads the model. It picks its own device, so a laptop can drive GPUs."""

    model: ModelIdentity
    dtype: str | None
    backend: str
    decoder: str


@lru_cache(maxsize=1)
def _load(recipe: _LoadOptions) -> Encoder:
    model = recipe.model
    assert model.source is not None
    encoder = Encoder.from_pretrained(
        model.source,
        revision=model.revision,
        quantize=model.quantize,
        dtype=recipe.dtype,
        backend=recipe.backend,
        decoder=recipe.decoder,
    )
    if encoder.model.identity.fingerprint != model.fingerprint:
        raise ValueError(
            f"A worker finds {encoder.model.identity} where this machine has {model}. Copy the model there."
        )
    return encoder


def _run_task(recipe: _LoadOptions, jobs: list[Job], sampling: Sampling) -> tuple[list[Outcome], str, float]:
    """The outcomes, the thread that made them, and its seconds."""
    with _loading:
        encoder = _load(recipe)
    start = time.perf_counter()
    outcomes = list(encode_jobs(encoder, jobs, sampling))
    return outcomes, f"{get_worker().address}/{threading.get_ident()}", time.perf_counter() - start


def _join(segments: Mapping[int, Outcome]) -> Outcome:
    ordered = [segments[first] for first in sorted(segments)]
    if causes := [outcome for outcome in ordered if isinstance(outcome, str)]:
        return causes[0]
    return Rows(*map(np.concatenate, zip(*(vars(rows).values() for rows in ordered), strict=True)))


def encode_on_cluster(
    scheduler: str,
    encoder: Encoder,
    estimates: Mapping[str, Estimate],
    sampling: Sampling,
    advance: Advance,
    busy_seconds: dict[str, float],
) -> Generator[tuple[str, Outcome], None, None]:
    """Yields each file when all of it is done. Adds each worker thread's time to `busy_seconds`."""
    model = encoder.model
    if model.identity.source is None:
        raise ValueError(
            "Workers load the model by name, and this one is saved nowhere. Save it, and load it from there."
        )
    dtype = None if model.dtype == resolve_dtype(None, model.device) else str(model.dtype)
    recipe = _LoadOptions(model.identity, dtype, model.tower.backend, encoder.decoder)
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"{scheduler}: no Dask scheduler answers there. Check the address.") from error

    with client:
        client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        tasks = deque(make_tasks(estimates, sum(client.nthreads().values()), split_videos=not sampling.content_aware))
        segments_of = Counter(job.media for task in tasks for job in task.jobs)
        done: dict[str, dict[int, Outcome]] = defaultdict(dict)
        running: dict[object, Task] = {}
        finished = as_completed(loop=client.loop)
        while tasks or running:
            # One task per thread: Dask assigns what it is given at once, and would undo the longest-first order.
            for _ in range(min(len(tasks), max(1, sum(client.nthreads().values())) - len(running))):
                future = client.submit(_run_task, recipe, tasks[0].jobs, sampling, pure=False)
                running[future] = tasks.popleft()
                finished.add(future)
            task = running.pop(future := next(finished))
            try:
                outcomes, thread, seconds = future.result()
                busy_seconds[thread] = busy_seconds.get(thread, 0) + seconds
            except KilledWorker:
                outcomes = [
                    f"{job.media}: every worker that was given it died. Check their memory." for job in task.jobs
                ]
            advance(task.flops)
            for job, outcome in zip(task.jobs, outcomes, strict=True):
                done[job.media][job.samples.start if job.samples else 0] = outcome
                if len(done[job.media]) == segments_of[job.media]:
                    yield job.media, _join(done.pop(job.media))
