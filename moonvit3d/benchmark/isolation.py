"""Runs measurements in a fresh process, which has its own peak memory and may run out of memory safely."""

import multiprocessing
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Self, TypeVar

import psutil

from moonvit3d._utils.processes import Connection, guardian
from moonvit3d.inference.runner import is_out_of_memory

T = TypeVar("T")
_WATCH_SECONDS, _SAMPLE_SECONDS = 0.05, 0.005
_KILLED = -9  # the exit code after SIGKILL, which Linux and macOS send when memory runs out


class PeakMemory:
    """The most resident memory that this process has in a `with` block. A thread samples it every 5 ms."""

    def __enter__(self) -> Self:
        self.bytes, self._ended, self._sampler = 0, threading.Event(), threading.Thread(target=self._sample)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._sampler.join()

    def _sample(self) -> None:
        process, has_ended = psutil.Process(), False
        while not has_ended:
            has_ended = self._ended.wait(_SAMPLE_SECONDS)
            self.bytes = max(self.bytes, process.memory_info().rss)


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
        assert child.pid
        guardian.watch(child.pid)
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
    except (EOFError, BrokenPipeError):  # Windows raises the second
        child.join()
        if child.exitcode == _KILLED:
            raise MemoryError from None
        raise ChildProcessError(f"A measurement's process ended with status {child.exitcode}.") from None
    finally:
        child.kill()
        child.join()
