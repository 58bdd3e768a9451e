"""What runs in a child of `pool.py`: it keeps files open, and answers one call about one of them at a time."""

import io
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from moonvit3d._utils.processes import Connection, send
from moonvit3d.errors import MediaError
from moonvit3d.media.files import translating_os_errors
from moonvit3d.media.source import Source, pixel_limit

TICK_SECONDS = 0.1
SAME_AGAIN = ...  # stands for a frame that is shown again, so that it is sent only once
_MAX_PASSES = 16  # over the file in one call; reading beyond that is going in circles
_ATTRIBUTES = ("width", "height", "is_image", "duration", "holds", "recorded", "edited", "own_fps", "tolerance")

Opener = Callable[[str, BinaryIO], Source]


class Key(NamedTuple):
    """Names an open file, or a stream of its frames or strips."""

    file: int
    stream: int = 0


class FileOnDisk(NamedTuple):
    """Where a child finds the file that its parent has open, and how it knows that it is the same one."""

    path: str
    status: os.stat_result

    def open(self, name: str) -> io.FileIO:
        if os.path.samestat(os.fstat((file := io.FileIO(self.path)).fileno()), self.status):
            return file
        file.close()
        raise MediaError(f"{name}: was replaced while it was being read. Try again.")


class _OpenFile(NamedTuple):
    file: BinaryIO
    source: Source
    pixel_limit: int


def serve(connection: Connection) -> None:
    """A child's whole life. It answers each request with the result or the error, and the warnings."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # where Linux runs out of memory, it kills this first
    session, issued = _Session(connection), list[Warning]()
    warnings.simplefilter("always", append=True)
    warnings.showwarning = lambda message, *_: issued.append(message)

    with suppress(EOFError, OSError):  # the parent has ended
        while True:
            method, *arguments = connection.recv()
            session.bytes_read, session.last_report = 0, time.monotonic()
            try:
                result = getattr(session, method)(*arguments)
            except MediaError as error:
                result = error
            except Exception as error:  # a crash like any other
                result = MediaError(f"{session.name}: the decoder failed ({error!r}). Re-encode it, or leave it out.")
            send(connection, (result, issued))
            issued.clear()


class _Session:
    """What a child has open. The parent calls its methods."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.name = connection, ""
        self.bytes_read, self.last_report = 0, 0.0
        self._files: dict[int, _OpenFile] = {}
        self._streams: dict[Key, Iterator[Any]] = {}

    def process_id(self) -> int:
        """In a virtual environment on Windows, the process that the parent started is only a launcher."""
        return os.getpid()

    def open(self, key: Key, name: str, content: FileOnDisk | bytes, opener: Opener, limit: int) -> None:
        self.name = name
        pixel_limit.set(limit)
        with translating_os_errors(name), ExitStack() as on_failure:
            raw = io.BytesIO(content) if isinstance(content, bytes) else content.open(name)
            file = on_failure.enter_context(_WatchedFile(raw, self))
            self._files[key.file] = _OpenFile(file, opener(name, file), limit)
            on_failure.pop_all()
        self._select(key).issue_warnings()

    def describe(self, key: Key) -> dict[str, Any]:
        source = self._select(key)
        return {name: getattr(source, name) for name in _ATTRIBUTES}

    def ask(self, key: Key, method: str) -> Any:
        return getattr(self._select(key), method)()

    def begin(self, key: Key, method: str, arguments: tuple[Any, ...], done: int) -> None:
        """Starts a stream of frames or strips, without the first `done` items, which another child has given."""
        source = self._select(key)
        if method == "frames_at":
            times, *options = arguments
            items: Iterator[Any] = source.frames_at(times[done:], *options)
        else:
            items = islice(source.strips(*arguments), done, None)
        self._streams[key] = (SAME_AGAIN if item is last else item for last, item in pairwise(chain([None], items)))

    def advance(self, key: Key) -> Any:
        """The next item of a stream, or None at its end."""
        self._select(key)
        return next(self._streams[key], None)

    def close(self, keys: Iterable[Key]) -> None:
        for key in sorted(keys, reverse=True):  # a file's streams come before it
            self._streams.pop(key, None)
            if not key.stream and key.file in self._files:
                self._files.pop(key.file).file.close()

    def _select(self, key: Key) -> Source:
        _, source, limit = self._files[key.file]
        self.name = source.name
        pixel_limit.set(limit)
        return source


class _WatchedFile(io.BufferedReader):
    """Reading is what tells a long scan or seek from a hang."""

    def __init__(self, raw: Any, session: _Session) -> None:
        self._session, self._most_bytes = session, _MAX_PASSES * (raw.seek(0, io.SEEK_END) + 2**16)
        raw.seek(0)
        super().__init__(raw)

    def read(self, size: int | None = -1) -> bytes:
        data, session = super().read(size), self._session
        session.bytes_read += len(data)
        if data and session.bytes_read < self._most_bytes and time.monotonic() > session.last_report + TICK_SECONDS:
            session.last_report = time.monotonic()
            send(session.connection, None)
        return data
