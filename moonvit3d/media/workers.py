"""Opens and decodes files in child processes, so that a decoder that crashes, hangs or fills memory costs one file.

Child processes keep a decoder's fault from ending the run. They are not a security sandbox.
"""

import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any, BinaryIO

from moonvit3d.errors import MediaError, MediaWarning
from moonvit3d.media.child import Key, Opener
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
        self._key, self._descriptors, self._content = Key(next(_numbers)), [], None
        self._child: Child | None = None
        self._was_retried = False
        if isinstance(getattr(file, "raw", file), io.FileIO):  # an archive's member may have the archive's descriptor
            file.flush()
            self._descriptors = [file.fileno()]
        else:
            file.seek(0)
            self._content = file.read()

        vars(self).update(self._in_child(lambda child: self._call(child, "describe", self._key)))

    def frames_at(
        self, times: Iterable[float], tolerance: float, shortcuts: Shortcuts | None = None
    ) -> Iterator[Pixels]:
        wanted = list(times)
        return self._stream(lambda done: ("frames_at", (wanted[done:], tolerance, shortcuts), 0))

    def strips(self, size: tuple[int, int] | None = None) -> Iterator[Strip]:
        return self._stream(lambda done: ("strips", (size,), done))

    def frame_times(self) -> Sequence[float]:
        return list(self._ask("frame_times"))

    def keyframe_times(self) -> Sequence[float]:
        return list(self._ask("keyframe_times"))

    def verify(self) -> None:
        self._ask("verify")

    def close(self) -> None:
        pool.close(lambda key: key.file == self._key.file)

    def _ask(self, method: str) -> Any:
        return self._in_child(lambda child: self._call(child, "ask", self._key, method))

    def _stream(self, resume: Callable[[int], tuple[str, tuple[Any, ...], int]]) -> Iterator[Any]:
        """`resume` gives the arguments of the child's `begin` for a stream of which so many items are done."""
        key, shown = Key(self._key.file, next(_numbers)), None

        def advance(done: int, child: Child) -> Any:
            if child.open.get(key) != done:
                self._call(child, "begin", key, *resume(done))
            child.open[key] = done + 1
            return self._call(child, "advance", key)

        try:
            for done in count():
                if (item := self._in_child(partial(advance, done))) is None:
                    return
                shown = shown if item is ... else item
                yield shown
        finally:
            pool.close(lambda each: each == key)

    def _in_child(self, work: Callable[[Child], Any], *, alone: bool = False) -> Any:
        """Runs it with a child that has this file open. If that child was lost to an unclear cause, it retries once."""
        try:
            with pool.turn(self._child, self._check_cancelled, alone=alone) as child:
                self._child = child
                if self._key not in child.open:
                    child.open[self._key] = 0
                    arguments = self._key, self.name, self._content, self._opener, self._pixel_limit
                    self._call(child, "open", *arguments, descriptors=self._descriptors)
                return work(child)
        except BaseException as error:
            self.close()
            if not isinstance(error, ChildLostError):
                raise
            if error.is_certain or self._was_retried:
                raise MediaError(f"{self.name}: {error}") from None
        self._was_retried = True
        return self._in_child(work, alone=True)

    def _check_cancelled(self) -> None:
        if any(each.is_cancelled for each in (*self._cancellations, *_cancellations.get())):
            raise ChildLostError("its decoding was cancelled.")

    def _call(self, child: Child, *request: Any, descriptors: Sequence[int] = ()) -> Any:
        result, issued = child.call(*request, descriptors=descriptors)
        for warning in issued:
            if isinstance(warning, MediaWarning):
                self.add_warnings([str(warning)])
            else:
                warnings.warn(warning, stacklevel=2)
        if isinstance(result, MediaError):
            raise result
        return result
