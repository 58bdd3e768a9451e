"""Runs a benchmark's rows in a worker process, so that one that raises, crashes or hangs does not lose the rest."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

Row = dict[str, Any]
Case = tuple[Row, Callable[[], Row]]  # what the row is, and a picklable call that measures it


def describe_failure(error: Exception) -> Row:
    text = f"{type(error).__name__}: {error}"  # torch gives the cause first, and Triton last
    return {"failure": text if len(text) < 600 else f"{text[:300]} [...] {text[-300:]}"}


def _measure(work: Callable[[], Row]) -> Row:
    try:
        return work()
    except Exception as error:  # described here, since a compiler's exceptions do not all survive pickling
        return describe_failure(error) | {"passed": False}


@contextmanager
def _worker() -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid = pool.submit(os.getpid).result()
        try:
            yield pool
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def run_cases(cases: Iterable[Case], *, row_seconds: float, total_seconds: float) -> Iterator[Row]:
    """One row per case. A failed one is followed by a fresh process, since a GPU fault spoils all later work in it."""
    waiting, deadline = list(cases), time.monotonic() + total_seconds
    while waiting and time.monotonic() < deadline:
        with _worker() as pool:
            row: Row = {}
            while waiting and row.get("passed", True) and time.monotonic() < deadline:
                label, work = waiting.pop(0)
                try:
                    row = pool.submit(_measure, work).result(row_seconds)
                except Exception as error:
                    row = describe_failure(error) | {"passed": False}
                yield label | row
    for label, _ in waiting:
        yield label | {"skipped": "no time left"}
