"""Hands tasks to the workers, and joins what comes back."""

import time
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from distributed import Client, KilledWorker, wait

from moonvit3d._utils.console import Advance
from moonvit3d.errors import MediaWarning
from moonvit3d.index.cluster.tasks import Task, make_tasks
from moonvit3d.index.cluster.worker import Recipe, run_task
from moonvit3d.index.storage.entries import Rows
from moonvit3d.index.work import Encoded, Estimate, Outcome
from moonvit3d.inference.encoder import Encoder
from moonvit3d.sampling import Sampling

_CONNECT_SECONDS, _POLL_SECONDS = 10.0, 1.0
_WARN_SECONDS, _GIVE_UP_SECONDS = 5.0, 300.0  # without any worker
_KEPT = "Finished files are kept; run again to do the rest."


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
    recipe = Recipe(model.identity, str(model.dtype), model.tower.backend, encoder.decoder, encoder.workers)

    with _connect(scheduler) as client:
        threads = _wait_for_threads(client, scheduler)
        tasks = deque(make_tasks(estimates, threads, split_videos=not sampling.content_aware))
        segments_of = Counter(piece.path for task in tasks for piece in task.pieces)
        done: dict[str, dict[int, Outcome]] = defaultdict(dict)
        running: dict[Any, Task] = {}
        while tasks or running:
            # One task per thread: Dask assigns what it is given at once, and would undo the longest-first order.
            for _ in range(min(len(tasks), _wait_for_threads(client, scheduler) - len(running))):
                task = tasks.popleft()
                running[client.submit(run_task, recipe, task.pieces, sampling, pure=False)] = task
            with suppress(TimeoutError):
                wait(list(running), timeout=_POLL_SECONDS, return_when="FIRST_COMPLETED")

            for future in [future for future in running if future.done()]:
                task = running.pop(future)
                if (outcomes := _collect(future, task, busy_seconds)) is None:
                    tasks.extendleft(Task([piece], task.flops / len(task.pieces)) for piece in task.pieces)
                    continue
                advance(task.flops)
                for (path, samples), outcome in zip(task.pieces, outcomes, strict=True):
                    done[path][samples.start if samples else 0] = outcome
                    if len(done[path]) == segments_of[path]:
                        yield path, _join(done.pop(path))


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
    """The workers' threads, once there are any."""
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


def _collect(future: Any, task: Task, busy_seconds: dict[str, float]) -> list[Outcome] | None:
    """None for a bundle that kills its workers: its files must be tried one by one, to find the one to blame."""
    try:
        outcomes, thread, seconds = future.result()
    except KilledWorker:
        if len(task.pieces) > 1:
            return None
        cause = "every worker that was given it died. It crashes the decoder, or needs more memory than they have."
        return [f"{task.pieces[0].path}: {cause}"]
    busy_seconds[thread] = busy_seconds.get(thread, 0) + seconds
    return list(outcomes)


def _join(segments: Mapping[int, Outcome]) -> Outcome:
    ordered = []
    for first in sorted(segments):
        if isinstance(outcome := segments[first], str):
            return outcome
        ordered.append(outcome)
    rows = Rows(*map(np.concatenate, zip(*(each.rows for each in ordered), strict=True)))
    messages = tuple(dict.fromkeys(message for each in ordered for message in each.warnings))
    for message in messages:  # so far, only a worker's log has them
        warnings.warn(message, MediaWarning, stacklevel=1)
    return Encoded(rows, messages)
