"""The decoder processes as their parent sees them: watching over one, and sharing a fixed number among all files.

A child holds several files open but answers one call at a time, so it is clear which file hangs it. A child that takes
long over a call leaves the pool with that file, and a new one takes its place, so that other files do not wait for it.
"""

import atexit
import math
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from moonvit3d._utils.memory import available_bytes, usable_cpus
from moonvit3d._utils.processes import after_fork, guardian, receive, start_child
from moonvit3d.media.child import TICK_SECONDS, serve

MAX_CHILD_BYTES = 8 * 2**30  # twice what the largest allowed image takes
_LARGE_CHILD_BYTES = 2**29  # a larger child is ended when memory runs short, or once it has no file open
_MIN_SIZE, _MAX_SIZE = 2, 8
_SLOW_CALL_SECONDS = 1.0
_MAX_MOVES = 2  # a caller that has waited behind this many slow calls gets a child of its own


class ChildLostError(Exception):
    """A call did not finish. The message gives the cause, and is worded to follow a file's name."""

    def __init__(self, cause: str, *, is_certain: bool = True) -> None:
        super().__init__(cause)
        self.is_certain = is_certain  # False if another file in the same child may be to blame


class Child:
    """The parent's end of a child. While it waits for a reply, it watches the child's progress and memory."""

    stall_seconds = 60  # how long a call may go on without a reply and without reading further in its file

    def __init__(self) -> None:
        self.files: dict[int, dict[int, int]] = {}  # for each open file, how many items each of its streams has given
        self.unwanted: set[int] = set()  # the files to close after the present call
        self.queue: deque[object] = deque()  # a ticket for each caller. Only the first may call
        self.is_ready = self.is_ended = False
        self._call_began = math.inf
        self._process, self.connection = start_child(serve)
        self._usage = psutil.Process(self._process.pid)

    @property
    def is_slow(self) -> bool:
        return time.monotonic() - self._call_began > _SLOW_CALL_SECONDS

    def wait_until_ready(self) -> None:
        try:
            self._usage = psutil.Process(self._wait_for_reply(lambda: None))
        except (ChildLostError, OSError, EOFError, psutil.NoSuchProcess) as error:
            self.end()
            raise RuntimeError(f"A process for decoding could not be started with {sys.executable}.") from error
        guardian.watch(self._usage.pid)
        self.is_ready = True

    def call(self, *request: Any, check_cancelled: Callable[[], None] = lambda: None) -> Any:
        """Makes a call as `child.py` describes it, and gives the reply. A call that is cut short ends the child."""
        self._call_began = time.monotonic()
        try:
            self.connection.send(request)
            return self._wait_for_reply(check_cancelled)
        except (OSError, EOFError):
            status = self.end()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            message = f"crashed the decoder ({cause}). Re-encode it, or leave it out."
            raise ChildLostError(message, is_certain=False) from None
        except BaseException:
            self.end()
            raise
        finally:
            self._call_began = math.inf

    def close_unwanted(self) -> None:
        with suppress(ChildLostError):
            while self.unwanted and not self.is_ended:
                self.files.pop(file := self.unwanted.pop(), None)
                self.call(file, "close")

    def end(self) -> int:
        self.is_ended = True
        self._process.kill()
        self.connection.close()
        return self._process.wait()

    def resident_bytes(self) -> int:
        with suppress(psutil.NoSuchProcess):
            return int(self._usage.memory_info().rss)
        return 0

    def _wait_for_reply(self, check_cancelled: Callable[[], None]) -> Any:
        silent_ticks = 0  # counted instead of reading the clock, which runs on during Ctrl-Z
        while silent_ticks * TICK_SECONDS < self.stall_seconds:
            self._check_memory()
            if not self.connection.poll(TICK_SECONDS):
                silent_ticks += 1
            elif (reply := receive(self.connection)) is None:  # the child is making progress
                silent_ticks = 0
            else:
                return reply
            check_cancelled()
        raise ChildLostError(f"the decoder made no progress for {self.stall_seconds} s. Re-encode it.")

    def _check_memory(self) -> None:
        used = self.resident_bytes()
        if used > MAX_CHILD_BYTES or (used > _LARGE_CHILD_BYTES and available_bytes() < _LARGE_CHILD_BYTES / 2):
            limit = f"the limit of {MAX_CHILD_BYTES / 2**30:g} GiB" if used > MAX_CHILD_BYTES else "what is free"
            message = f"decoding it takes more memory than {limit}. Scale it down, or leave it out."
            raise ChildLostError(message, is_certain=len(self.files) <= 1)


class Pool:
    def __init__(self) -> None:
        self.size = min(max(_MIN_SIZE, usable_cpus()), _MAX_SIZE)  # children are started only as they are needed
        self.children: set[Child] = set()
        self._shared: list[Child] = []  # those that take new files. The others end with their last file
        self._changed = threading.Condition()  # re-entrant, since the garbage collector can close a file at any point

    @contextmanager
    def turn(self, own: Child | None, check_cancelled: Callable[[], None], *, alone: bool = False) -> Iterator[Child]:
        """Waits until a child is free: `own`, unless that is slow or has ended. With `alone`, it is a new child."""
        ticket, moves = object(), 0
        with self._changed:
            child = self._start() if alone else own or self._choose()
            child.queue.append(ticket)
        try:
            with self._changed:
                while child.is_ended or child.queue[0] is not ticket:
                    check_cancelled()
                    if child.is_ended or child.is_slow:
                        moves += child.is_slow
                        other = self._choose() if moves < _MAX_MOVES else self._start()
                        child.queue.remove(ticket)
                        (child := other).queue.append(ticket)
                    else:
                        self._changed.wait(TICK_SECONDS)
            if not child.is_ready:
                child.wait_until_ready()
            check_cancelled()
            yield child
        finally:
            self._leave(child, ticket)

    def close(self, file: int) -> None:
        """Closes the file wherever it is open: at once in a free child, and in a busy one after the present call."""
        for child in list(self.children):
            if file in child.files:
                child.unwanted.add(file)
                self._close_unwanted_if_free(child)

    def end(self) -> None:
        """Ends the children that have no caller."""
        with self._changed:
            for child in [each for each in self.children if not each.queue]:
                self.children.discard(child)
                child.end()

    def forget(self) -> None:
        """After a fork, the children belong to the other process."""
        for child in self.children:
            child.is_ended = True
            child.connection.close()
        self.children, self._shared, self._changed = set(), [], threading.Condition()

    def _choose(self) -> Child:
        """An unused child, else a new one if the pool has room, else the least busy. Slow ones leave to make room."""
        prompt = [child for child in self._shared if not (child.is_ended or child.is_slow)]
        child = min(prompt, key=lambda each: (len(each.queue), len(each.files)), default=None)
        if child is None or ((child.queue or child.files) and len(prompt) < self.size):
            self._shared = [*prompt, child := self._start()]
        return child

    def _start(self) -> Child:
        self.children.add(child := Child())
        return child

    def _leave(self, child: Child, ticket: object) -> None:
        try:
            if child.queue[0] is ticket:
                child.close_unwanted()
        finally:
            with self._changed:
                child.queue.remove(ticket)
                is_unused = not (child.files or child.queue or child.is_ended)
                if is_unused and (child not in self._shared or child.resident_bytes() > _LARGE_CHILD_BYTES):
                    child.end()
                if child.is_ended:
                    self.children.discard(child)
                self._changed.notify_all()
        self._close_unwanted_if_free(child)  # another thread may have closed a file in the meantime

    def _close_unwanted_if_free(self, child: Child) -> None:
        with self._changed:
            if child.queue or child.is_ended or not child.unwanted:
                return
            child.queue.append(ticket := object())
        self._leave(child, ticket)


pool = Pool()
atexit.register(pool.end)
after_fork(pool.forget)
