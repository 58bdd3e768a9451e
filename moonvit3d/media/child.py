"""The program of a decoder process. It keeps files open, and answers one call about one of them at a time.

A call is a file's number, the name of a method of `_OpenFile`, and that method's arguments. The reply is the result or
the `MediaError`, with the warnings that were issued. Until then, the child sends None now and then to show progress.
"""

import io
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from moonvit3d._utils.processes import Connection, send
from moonvit3d.errors import MediaError
from moonvit3d.media.files import translating_os_errors
from moonvit3d.media.source import Source, pixel_limit

TICK_SECONDS = 0.1
SAME_AGAIN = ...  # stands for a frame that is shown again, so that it is sent only once
_MAX_PASSES = 16  # a call that reads the file more often than this is going in circles
_ATTRIBUTES = ("width", "height", "is_image", "duration", "holds", "recorded", "edited")

Opener = Callable[[str, BinaryIO], Source]


class FileOnDisk(NamedTuple):
    path: str
    status: os.stat_result  # of the parent's open file, so that the child notices if the path now names another


def serve(connection: Connection) -> None:
    """Answers calls until the parent ends."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if Linux runs out of memory, it kills this first
    files, issued = defaultdict[int, _OpenFile](lambda: _OpenFile(connection)), list[Warning]()
    warnings.simplefilter("always", append=True)
    warnings.showwarning = lambda message, *_: issued.append(message)

    with suppress(EOFError, OSError):
        send(connection, os.getpid())  # in a virtual environment on Windows, the parent started only a launcher
        while True:
            number, method, *arguments = connection.recv()
            result = files[number].answer(method, arguments)
            if method == "close":
                del files[number]
            send(connection, (result, issued))
            issued.clear()


class _OpenFile:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._context = connection, Context()  # each file has its own limit on pixels
        self._file: _WatchedFile | None = None
        self._streams: dict[int, Iterator[Any]] = {}

    def answer(self, method: str, arguments: list[Any]) -> Any:
        if self._file:
            self._file.begin_call()
        try:
            return self._context.run(getattr(self, method), *arguments)
        except MediaError as error:
            return error
        except Exception as error:
            return MediaError(f"{self._name}: the decoder failed ({error!r}). Re-encode it, or leave it out.")

    def open(self, name: str, content: FileOnDisk | bytes, opener: Opener, limit: int) -> None:
        self._name = name
        pixel_limit.set(limit)
        with translating_os_errors(name):
            raw = io.FileIO(content.path) if isinstance(content, FileOnDisk) else io.BytesIO(content)
            self._file = _WatchedFile(raw, self._connection)
            if isinstance(content, FileOnDisk) and not os.path.samestat(os.fstat(raw.fileno()), content.status):
                raise MediaError(f"{name}: was replaced while it was being read. Try again.")
            self._source = opener(name, self._file)
        self._source.issue_warnings()

    def describe(self) -> dict[str, Any]:
        return {name: getattr(self._source, name) for name in _ATTRIBUTES}

    def ask(self, method: str, *arguments: Any) -> Any:
        return getattr(self._source, method)(*arguments)

    def begin(self, stream: int, method: str, arguments: tuple[Any, ...], skipped: int) -> None:
        """Starts a stream of the frames or strips that this method of the source yields, after the first `skipped`."""
        items = islice(getattr(self._source, method)(*arguments), skipped, None)
        self._streams[stream] = (SAME_AGAIN if item is last else item for last, item in pairwise(chain([None], items)))

    def advance(self, stream: int) -> Any:
        """The stream's next item, or None at its end."""
        return next(self._streams[stream], None)

    def close(self) -> None:
        self._streams.clear()
        if self._file:
            self._file.close()


class _WatchedFile(io.BufferedReader):
    """Tells the parent that it is being read, so that a long scan or seek is not taken for a hang."""

    def __init__(self, raw: Any, connection: Connection) -> None:
        self._connection, self._size = connection, raw.seek(0, io.SEEK_END)
        raw.seek(0)
        super().__init__(raw)
        self.begin_call()

    def begin_call(self) -> None:
        self._bytes_left, self._last_report = _MAX_PASSES * (self._size + 2**16), time.monotonic()

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._bytes_left -= len(data)
        if data and self._bytes_left > 0 and time.monotonic() > self._last_report + TICK_SECONDS:
            self._last_report = time.monotonic()
            send(self._connection, None)
        return data
