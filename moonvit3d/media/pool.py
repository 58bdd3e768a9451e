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
from moonvit3d.media.child import TICK_SECONDS, Key, serve

MAX_CHILD_BYTES = 8 * 2**30  # twice what the largest image that is allowed takes
_LARGE_CHILD_BYTES = 2**29  # such a child is ended when memory runs short, or once it has no file open
_MIN_SIZE, _MAX_SIZE = 2, 8
_SLOW_CALL_SECONDS = 1.0
_MAX_MOVES = 2  # a call that has been behind so many slow ones gets a child of its own


class ChildLostError(Exception):
    """The message gives the cause, and follows a file's name."""

    def __init__(self, cause: str, *, is_certain: bool = True) -> None:
        super().__init__(cause)
        self.is_certain = is_certain  # that the file in the call is at fault, and not another in the same child


class Child:
    """The parent's end of a child. While it waits for an answer, it watches the child's time and memory."""

    stall_seconds = 60  # the limit on time without an answer, and without reading on in the file

    def __init__(self) -> None:
        self.open: dict[Key, int] = {}  # its files and streams, each with the number of items that it has given
        self.unwanted: set[Key] = set()  # those to close once it is free
        self.queue: deque[object] = deque()  # the callers. The first has the turn
        self.check_cancelled: Callable[[], None] = _never_cancelled
        self.call_began = math.inf
        self.is_in_call = self.is_ready = self.is_ended = False  # the first stays set if a call is cut short
        self._process, self.connection = start_child(serve)
        self._usage = psutil.Process(self._process.pid)

    @property
    def is_slow(self) -> bool:
        return time.monotonic() - self.call_began > _SLOW_CALL_SECONDS

    def wait_until_ready(self) -> None:
        """Its start is no file's fault, and does not count as a slow call."""
        try:
            pid, _ = self.call("process_id")
            self._usage = psutil.Process(pid)
        except (ChildLostError, psutil.NoSuchProcess) as error:
            raise RuntimeError(f"A process for decoding could not be started with {sys.executable}.") from error
        guardian.watch(pid)
        self.is_ready = True

    def call(self, *request: Any) -> tuple[Any, list[Warning]]:
        """Call a method of the session in `child.py`. Gives its result or its `MediaError`, and its warnings."""
        self.is_in_call, self.call_began = True, time.monotonic() if self.is_ready else math.inf
        self._check()
        try:
            self.connection.send(request)
            while (reply := self._receive()) is None:  # it tells of progress
                self.check_cancelled()
                self._check()
        except (OSError, EOFError):
            status = self.end()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            message = f"crashed the decoder ({cause}). Re-encode it, or leave it out."
            raise ChildLostError(message, is_certain=False) from None
        self.is_in_call, self.call_began = False, math.inf
        return tuple(reply)

    def end(self) -> int:
        self.is_ended = True
        self._process.kill()
        self.connection.close()
        return self._process.wait()

    def _receive(self) -> Any:
        for _ in range(round(self.stall_seconds / TICK_SECONDS)):  # not by the clock, which runs on during Ctrl-Z
            if self.connection.poll(TICK_SECONDS):
                return receive(self.connection)
            self.check_cancelled()
            self._check()
        raise ChildLostError(f"the decoder made no progress for {self.stall_seconds} s. Re-encode it.")

    def _check(self) -> None:
        used = self.resident_bytes()
        if used > MAX_CHILD_BYTES or (used > _LARGE_CHILD_BYTES and available_bytes() < _LARGE_CHILD_BYTES / 2):
            limit = f"the limit of {MAX_CHILD_BYTES / 2**30:g} GiB" if used > MAX_CHILD_BYTES else "what is free"
            message = f"decoding it takes more memory than {limit}. Scale it down, or leave it out."
            raise ChildLostError(message, is_certain=len({key.file for key in list(self.open)}) <= 1)

    def resident_bytes(self) -> int:
        with suppress(psutil.NoSuchProcess):
            return int(self._usage.memory_info().rss)
        return 0


def _never_cancelled() -> None:
    pass


class Pool:
    def __init__(self) -> None:
        self.size = min(max(_MIN_SIZE, usable_cpus()), _MAX_SIZE)  # children are started only as they are needed
        self.children: set[Child] = set()
        self._shared: list[Child] = []  # those that take new files. The others end with their last file
        self._changed = threading.Condition()  # re-entrant, since the garbage collector can close a file at any point

    @contextmanager
    def turn(self, own: Child | None, check_cancelled: Callable[[], None], *, alone: bool = False) -> Iterator[Child]:
        """Waits for the child that has the caller's file open, or else for another. With `alone`, it is a new one."""
        ticket, moves = object(), 0
        with self._changed:
            child = self._start() if alone else own or self._choose()
            child.queue.append(ticket)
        try:
            with self._changed:
                while child.is_ended or child.queue[0] is not ticket:
                    check_cancelled()
                    if child.is_ended or child.is_slow:
                        moves += not child.is_ended
                        other = self._choose() if moves < _MAX_MOVES else self._start()
                        child.queue.remove(ticket)
                        (child := other).queue.append(ticket)
                    else:
                        self._changed.wait(TICK_SECONDS)
            if not child.is_ready:
                child.wait_until_ready()
            check_cancelled()
            child.check_cancelled = check_cancelled
            yield child
        finally:
            self._leave(child, ticket)

    def close(self, is_unwanted: Callable[[Key], bool]) -> None:
        """Closes those files and streams: at once in a child that is free, and else after its present call."""
        for child in list(self.children):
            with self._changed:
                child.unwanted.update(filter(is_unwanted, list(child.open)))
                if child.queue or not child.unwanted:
                    continue
                child.queue.append(ticket := object())
            self._leave(child, ticket)

    def _choose(self) -> Child:
        """The least busy. A slow child loses its place only if there is no free one."""
        prompt = [child for child in self._shared if not (child.is_ended or child.is_slow)]
        child = min(prompt, key=lambda each: (len(each.queue), len(each.open)), default=None)
        if child is None or ((child.queue or child.open) and len(prompt) < self.size):
            self._shared = [*prompt, child := self._start()]
        return child

    def _start(self) -> Child:
        self.children.add(child := Child())
        return child

    def _leave(self, child: Child, ticket: object) -> None:
        """A caller that had the turn first closes what is unwanted. A child whose call was cut short is ended."""
        child_was_ours = child.queue[0] is ticket
        try:
            if child_was_ours:
                self._close_unwanted(child)
        finally:
            with self._changed:
                child.queue.remove(ticket)
                is_idle = not (child.open or child.queue)
                is_needless = is_idle and (child not in self._shared or child.resident_bytes() > _LARGE_CHILD_BYTES)
                if is_needless or (child_was_ours and child.is_in_call):
                    self.children.discard(child)
                    child.end()
                self._changed.notify_all()
        if child.unwanted and not child.is_ended:  # more came meanwhile
            self.close(lambda key: False)

    def _close_unwanted(self, child: Child) -> None:
        child.check_cancelled = _never_cancelled
        if child.unwanted and not (child.is_in_call or child.is_ended):
            with self._changed:
                keys = {key for key in child.open if child.unwanted & {key, Key(key.file)}}
                child.unwanted = set()
                child.open = {key: done for key, done in child.open.items() if key not in keys}
            with suppress(ChildLostError):
                child.call("close", keys)

    def end(self) -> None:
        """Ends the children that are in no call."""
        with self._changed:
            for child in [each for each in self.children if not each.queue]:
                self.children.discard(child)
                child.end()

    def forget(self) -> None:
        """After a fork: the children are the other process's."""
        for child in self.children:
            child.is_ended = True
            child.connection.close()
        self.children, self._shared, self._changed = set(), [], threading.Condition()


pool = Pool()
atexit.register(pool.end)
after_fork(pool.forget)
