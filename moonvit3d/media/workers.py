"""Opens and decodes files in child processes, so that a decoder that crashes, hangs or fills memory costs one file.

Child processes keep a decoder's fault from ending the run. They are not a security sandbox.
"""

import io
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, BinaryIO

from moonvit3d.errors import MediaError, MediaWarning
from moonvit3d.media.child import SAME_AGAIN, FileOnDisk, Opener
from moonvit3d.media.pool import Child, ChildLostError, pool
from moonvit3d.media.source import Pixels, Shortcuts, Source, Strip, pixel_limit

_numbers = count(1)  # of files and streams
is_isolated = ContextVar("is_isolated", default=False)
_cancellations: ContextVar[tuple["Cancellation", ...]] = ContextVar("cancellations", default=())


class Cancellation:
    """Ends isolated decoding from any thread, even in the middle of a call. That call raises a `MediaError`."""

    is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True

    def watch(self) -> None:
        """Applies it to everything that the current context opens or decodes from now on."""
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


def _content_for_child(file: BinaryIO) -> FileOnDisk | bytes:
    """A child opens a file on disk by its path. For anything else, such as an archive's member, it gets the bytes."""
    if isinstance(getattr(file, "raw", file), io.FileIO):
        file.flush()
        with suppress(OSError, TypeError):  # it has been deleted, or never had a name
            path = os.path.realpath(getattr(file, "path", file.name))  # the server gives its files another `name`
            if os.path.samestat(status := os.fstat(file.fileno()), os.stat(path)):  # noqa: PTH116
                return FileOnDisk(path, status)
    file.seek(0)
    return file.read()


class IsolatedSource(Source):
    """Forwards each method to the source that `opener`, which must be picklable, makes of the file in a child.

    A call may get another child than the last one did. The file is then opened there, and a stream of its frames goes
    on from where it was.
    """

    def __init__(self, name: str, file: BinaryIO, opener: Opener) -> None:
        self.name, self._number = name, next(_numbers)
        self._how_to_open = name, _content_for_child(file), opener, pixel_limit.get()
        self._cancellations = _cancellations.get()
        self._child: Child | None = None
        self._was_retried = False
        vars(self).update(self._in_child(self._call, "describe"))  # the size, duration and dates

    def frames_at(self, times: Iterable[float], shortcuts: Shortcuts | None = None) -> Iterator[Pixels]:
        wanted = list(times)
        return self._stream(lambda done: ("frames_at", (wanted[done:], shortcuts), 0))

    def strips(self, size: tuple[int, int] | None = None) -> Iterator[Strip]:
        return self._stream(lambda done: ("strips", (size,), done))

    def frame_times(self, keyframes_only: bool = False) -> Sequence[float]:
        return list(self._in_child(self._call, "ask", "frame_times", keyframes_only))

    def verify(self) -> None:
        self._in_child(self._call, "ask", "verify")

    def close(self) -> None:
        pool.close(self._number)

    def _stream(self, resume: Callable[[int], tuple[Any, ...]]) -> Iterator[Any]:
        """Fetches items one by one. `resume(done)` gives the arguments of the child's `begin` after so many items."""
        stream, done, previous = next(_numbers), 0, None

        def fetch_next(child: Child) -> Any:
            places = child.files[self._number]
            if places.get(stream) != done:  # this child has not begun the stream, or is at another place in it
                self._call(child, "begin", stream, *resume(done))
            places[stream] = done + 1
            return self._call(child, "advance", stream)

        while (item := self._in_child(fetch_next)) is not None:
            previous, done = previous if item is SAME_AGAIN else item, done + 1
            yield previous

    def _in_child(self, work: Callable[..., Any], *arguments: Any, alone: bool = False) -> Any:
        """Calls `work(child, *arguments)` with a child that has this file open.

        If the child is lost and another of its files may be to blame, this file gets one more try in a new child.
        """
        try:
            with pool.turn(self._child, self._check_cancelled, alone=alone) as child:
                self._child = child
                if self._number not in child.files:
                    child.files[self._number] = {}
                    self._call(child, "open", *self._how_to_open)
                return work(child, *arguments)
        except ChildLostError as error:
            self.close()
            if error.is_certain or self._was_retried:
                raise MediaError(f"{self.name}: {error}") from None
        except BaseException:
            self.close()
            raise
        self._was_retried = True
        return self._in_child(work, *arguments, alone=True)

    def _call(self, child: Child, method: str, *arguments: Any) -> Any:
        """Calls a method of the child's open file, issues its warnings and raises its error."""
        result, issued = child.call(self._number, method, *arguments, check_cancelled=self._check_cancelled)
        for warning in issued:
            if isinstance(warning, MediaWarning):
                self.add_warnings([str(warning)])
            else:
                warnings.warn(warning, stacklevel=2)
        if isinstance(result, MediaError):
            raise result
        return result

    def _check_cancelled(self) -> None:
        if any(each.is_cancelled for each in (*self._cancellations, *_cancellations.get())):
            raise ChildLostError("its decoding was cancelled.")
