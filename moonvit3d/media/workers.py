"""Opens and decodes files in child processes, so that a decoder that crashes, hangs or fills memory costs one file.

A child answers one call at a time, about one file, so it is always clear which file is at fault. Between calls it
belongs to the pool. A source that finds its child taken opens the file again in another, so nothing ever waits for one.
The children contain faults; they are no sandbox.
"""

import atexit
import io
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, BinaryIO

import psutil

from moonvit3d._utils.memory import available_bytes
from moonvit3d.errors import MediaError, MediaWarning
from moonvit3d.media.child import TICK_SECONDS, Opener, serve
from moonvit3d.media.source import Pixels, Shortcuts, Source, Strip, pixel_limit

MAX_CHILD_BYTES = 8 * 2**30  # twice what the largest image that is allowed takes
_LARGE_CHILD_BYTES = 2**29  # such a child is ended when memory runs short, and is not used for another file
_MAX_IDLE, _MAX_SPARE = 32, 9  # children between two calls, and those of them that have no file open
# Not through multiprocessing, which would run the caller's script again, and with it import torch.
_CHILD_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {serve.__module__} import serve; serve(int(sys.argv[1]))"
)

is_isolated = ContextVar("is_isolated", default=False)
_cancellations: ContextVar[tuple["Cancellation", ...]] = ContextVar("cancellations", default=())


class Cancellation:
    """Ends isolated decoding from any thread, even in the middle of a call. That call raises a `MediaError`."""

    is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True

    def watch(self) -> None:
        """Apply it to all that the current context opens or decodes from now on."""
        _cancellations.set((*_cancellations.get(), self))


@contextmanager
def isolated_decoding() -> Iterator[Cancellation]:
    """In this block, and in threads that copy its context, paths, bytes and files are decoded in child processes."""
    was_isolated, outer = is_isolated.get(), _cancellations.get()
    cancellation = Cancellation()
    cancellation.watch()
    is_isolated.set(True)
    try:
        yield cancellation
    finally:
        is_isolated.set(was_isolated)
        _cancellations.set(outer)


class IsolatedSource(Source):
    """Stands for the source that `opener`, which must be picklable, makes of the file in a child."""

    def __init__(self, name: str, file: BinaryIO, opener: Opener) -> None:
        self.name, self._opener, self._pixel_limit = name, opener, pixel_limit.get()
        self._cancellations = _cancellations.get()
        self._descriptors, self._content = [], None
        if isinstance(getattr(file, "raw", file), io.FileIO):  # an archive's member may have the archive's descriptor
            file.flush()
            self._descriptors = [file.fileno()]
        else:
            file.seek(0)
            self._content = file.read()

        with self._child() as child:
            vars(self).update(self._call(child, "describe"))

    def frames_at(
        self, times: Iterable[float], tolerance: float, shortcuts: Shortcuts | None = None
    ) -> Iterator[Pixels]:
        wanted = list(times)
        return self._stream(lambda done: ("frames_at", (wanted[done:], tolerance, shortcuts), 0))

    def strips(self, size: tuple[int, int] | None = None) -> Iterator[Strip]:
        return self._stream(lambda done: ("strips", (size,), done))

    def frame_times(self) -> Sequence[float]:
        with self._child() as child:
            return list(self._call(child, "ask", "frame_times"))

    def keyframe_times(self) -> Sequence[float]:
        with self._child() as child:
            return list(self._call(child, "ask", "keyframe_times"))

    def verify(self) -> None:
        with self._child() as child:
            self._call(child, "ask", "verify")

    def close(self) -> None:
        _pool.close(self)

    def _stream(self, resume: Callable[[int], tuple[str, tuple[Any, ...], int]]) -> Iterator[Any]:
        """`resume` gives the arguments of the child's `begin` for a stream of which so many items are done."""
        stream, shown = object(), None
        for done in count():
            with self._child(place := (stream, done)) as child:
                if child.place != place:
                    self._call(child, "begin", *resume(done))
                item = self._call(child, "advance")
                child.place = None if item is None else (stream, done + 1)
            if item is None:
                return
            shown = shown if item is ... else item
            yield shown

    @contextmanager
    def _child(self, place: object = None) -> Iterator["_Child"]:
        """One that has this file open."""
        child = _pool.take(self, place)
        try:
            child.cancellations = (*self._cancellations, *_cancellations.get())
            if child.source is not self:
                child.source = self
                arguments = self.name, self._content, self._opener, self._pixel_limit
                self._call(child, "open", *arguments, descriptors=self._descriptors)
            yield child
        except BaseException as error:
            child.clear()
            if isinstance(error, _ChildLostError):
                raise MediaError(f"{self.name}: {error}") from None
            raise
        finally:
            _pool.give_back(child)

    def _call(self, child: "_Child", *request: Any, descriptors: Sequence[int] = ()) -> Any:
        child.check()
        result, issued = child.call(*request, descriptors=descriptors)
        for warning in issued:
            if isinstance(warning, MediaWarning):
                self.warn(str(warning).removeprefix(f"{self.name}: "))
            else:
                warnings.warn(warning, stacklevel=2)
        if isinstance(result, MediaError):
            raise result
        return result


class _ChildLostError(Exception):
    """The message gives the cause, and follows a file's name."""


class _Child(io.RawIOBase):
    """The parent's end of a child. Reading its replies watches over it."""

    stall_seconds = 60  # the limit on time without an answer, and without reading on in the file

    def __init__(self) -> None:
        self.source: Source | None = None  # what it has open
        self.place: object = None  # where it is in a stream of frames or strips
        self.cancellations: Sequence[Cancellation] = ()
        self._is_in_call = False  # it stays set if a call is cut short

        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(self.stall_seconds)
        self._poller, self._replies = select.poll(), io.BufferedReader(self)
        self._poller.register(self._socket, select.POLLIN)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD_PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,  # never written to: see `_end_with_parent`
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent to handle
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        self._usage = psutil.Process(self._process.pid)
        _pool.children.add(self)

    def call(self, *request: Any, descriptors: Sequence[int] = ()) -> tuple[Any, list[Warning]]:
        """Call a method of the session in `child.py`. Gives its result or its `MediaError`, and its warnings."""
        self._is_in_call = True
        try:
            socket.send_fds(self._socket, [b"."], descriptors)
            with self._socket.makefile("wb") as requests:
                pickle.dump(request, requests, pickle.HIGHEST_PROTOCOL)
            while (reply := pickle.load(self._replies)) is None:  # it tells of progress
                self.check()
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self.end()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise _ChildLostError(f"crashed the decoder ({cause}). Re-encode it, or leave it out.") from None
        self._is_in_call = False
        return tuple(reply)

    def clear(self) -> bool:
        """Close its file. False if it is no longer of use, and then it has been ended."""
        self.source = self.place = None
        with suppress(_ChildLostError):
            if not self._is_in_call and self.call("close")[0] is None and self._resident_bytes() < _LARGE_CHILD_BYTES:
                return True
        self.end()
        return False

    def end(self) -> int:
        self._process.kill()
        self.disconnect()
        _pool.children.discard(self)
        return self._process.wait()

    def disconnect(self) -> None:
        assert self._process.stdin
        self._socket.close()
        self._process.stdin.close()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        for _ in range(round(self.stall_seconds / TICK_SECONDS)):  # not by the clock, which runs on during Ctrl-Z
            if self._poller.poll(1000 * TICK_SECONDS):
                return self._socket.recv_into(buffer)
            self.check()
        raise _ChildLostError(f"the decoder made no progress for {self.stall_seconds} s. Re-encode it.")

    def check(self) -> None:
        if any(each.is_cancelled for each in self.cancellations):
            raise _ChildLostError("its decoding was cancelled.")
        used = self._resident_bytes()
        if used > MAX_CHILD_BYTES or (used > _LARGE_CHILD_BYTES and available_bytes() < _LARGE_CHILD_BYTES / 2):
            limit = f"the limit of {MAX_CHILD_BYTES / 2**30:g} GiB" if used > MAX_CHILD_BYTES else "what is free"
            raise _ChildLostError(f"decoding it takes more memory than {limit}. Scale it down, or leave it out.")

    def _resident_bytes(self) -> int:
        with suppress(psutil.NoSuchProcess):
            return int(self._usage.memory_info().rss)
        return 0


class _Pool:
    def __init__(self) -> None:
        self.children: set[_Child] = set()
        self._idle: list[_Child] = []  # the last to have been used comes first
        self._lock = threading.RLock()  # the garbage collector can close a source at any point

    def take(self, source: Source, place: object) -> _Child:
        """The source's own child, else one with no file open, else any that is in no stream, else a new one."""

        def cost(child: _Child) -> tuple[bool, ...]:
            is_in_use = child.place not in (None, place)
            return is_in_use, child.source is not source, child.place != place, child.source is not None

        for _ in range(len(self._idle) + 3):
            with self._lock:
                child = min(self._idle, key=cost, default=None)
                if child and child.place not in (None, place) and len(self._idle) < _MAX_IDLE:
                    child = None  # else it interrupts the stream that had the last turn, whose next is furthest off
                self._idle = [each for each in self._idle if each is not child]
                if all(each.place for each in self._idle) and len(self._idle) < _MAX_IDLE - 1:
                    self._idle.append(_Child())  # it starts now, so that the next file need not wait
            taken = child or _Child()
            taken.cancellations = ()
            if taken.source is source or taken.clear():  # one that died while idle is not this file's fault
                return taken
        raise RuntimeError(f"A process for decoding could not be started with {sys.executable}.")

    def give_back(self, child: _Child) -> None:
        with self._lock:
            spare = sum(each.source is None for each in self._idle)
            is_needless = child.source is None and spare >= _MAX_SPARE
            if child in self.children and not is_needless:
                self._idle.insert(0, child)
                return
        child.end()

    def close(self, source: Source) -> None:
        with self._lock:
            own = [child for child in self._idle if child.source is source]
            self._idle = [child for child in self._idle if child not in own]
        for child in own:
            child.clear()
            self.give_back(child)

    def end(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for child in idle:
            child.end()

    def forget(self) -> None:
        """After a fork: the children are the other process's."""
        for child in self.children:
            child.disconnect()
        self.children, self._idle, self._lock = set(), [], threading.RLock()


_pool = _Pool()
atexit.register(_pool.end)
os.register_at_fork(after_in_child=_pool.forget)
