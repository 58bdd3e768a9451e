"""Runs measurements in a fresh process, which has its own peak memory and may run out of memory safely."""

import multiprocessing
import re
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import psutil

from moonvit3d.inference.runner import is_out_of_memory

T = TypeVar("T")
_WATCH_SECONDS = 0.05


def reset_peak_memory() -> None:
    """Start a new measurement of this process's peak resident memory."""
    Path("/proc/self/clear_refs").write_text("5")


def peak_memory_bytes() -> int:
    """The most resident memory since the last reset."""
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def _child(measure: Callable[[], Iterable[object]], connection: Connection) -> None:
    try:
        for result in measure():
            connection.send(result)
        connection.send(StopIteration())
    except Exception as error:
        connection.send(MemoryError() if is_out_of_memory(error) else error)


def isolated(measure: Callable[[], Iterable[T]], memory_limit_bytes: float) -> Iterator[T]:
    """Runs a picklable generator in a new process, and raises its exceptions here. Past the limit: MemoryError."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(measure, sender))
    child.start()
    sender.close()
    try:
        while True:
            # Watched rather than capped by rlimit, which counts address space: torch reserves far more than it uses.
            while not receiver.poll(_WATCH_SECONDS):
                with suppress(psutil.NoSuchProcess):
                    if psutil.Process(child.pid).memory_info().rss > memory_limit_bytes:
                        raise MemoryError
            if isinstance(result := receiver.recv(), StopIteration):
                return
            if isinstance(result, Exception):
                raise result
            yield result
    except EOFError:
        child.join()
        if child.exitcode == -signal.SIGKILL:  # the kernel's out-of-memory killer
            raise MemoryError from None
        raise ChildProcessError(f"A measurement's process ended with status {child.exitcode}.") from None
    finally:
        child.kill()
        child.join()
