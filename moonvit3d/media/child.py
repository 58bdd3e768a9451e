"""What runs in a child of `pool.py`: it keeps files open, and answers one call about one of them at a time."""

import fcntl
import io
import os
import pickle
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from moonvit3d.errors import MediaError
from moonvit3d.media.files import translating_os_errors
from moonvit3d.media.source import Source, pixel_limit

TICK_SECONDS = 0.1
_MAX_PASSES = 16  # over the file in one call; reading beyond that is going in circles
_ATTRIBUTES = ("width", "height", "is_image", "duration", "holds", "recorded", "edited", "own_fps", "tolerance")

Opener = Callable[[str, BinaryIO], Source]


class Key(NamedTuple):
    """Names an open file, or a stream of its frames or strips."""

    file: int
    stream: int = 0


class _OpenFile(NamedTuple):
    file: BinaryIO
    source: Source
    pixel_limit: int


def serve(descriptor: int) -> None:
    """A child's whole life."""
    _end_with_parent()
    connection = socket.socket(fileno=descriptor)
    requests, session = connection.makefile("rb"), _Session(connection.makefile("wb"))
    issued: list[Warning] = []
    warnings.simplefilter("always", append=True)
    warnings.showwarning = lambda message, *_: issued.append(message)

    with suppress(ConnectionError):
        while (received := socket.recv_fds(connection, 1, 1))[0]:
            method, *arguments = pickle.load(requests)
            session.bytes_read, session.last_report = 0, time.monotonic()
            try:
                result = getattr(session, method)(*arguments, *received[1])
            except MediaError as error:
                result = error
            except Exception as error:  # a crash like any other
                result = MediaError(f"{session.name}: the decoder failed ({error!r}). Re-encode it, or leave it out.")
            session.send((result, issued))
            issued.clear()


def _end_with_parent() -> None:
    """The kernel kills this process once its input is closed. PDEATHSIG would follow the thread that started it."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to all, and that is no file's fault
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # where memory runs out, this goes before the parent


class _Session:
    """What a child has open. The parent calls its methods."""

    def __init__(self, replies: BinaryIO) -> None:
        self._replies, self.name = replies, ""
        self.bytes_read, self.last_report = 0, 0.0
        self._files: dict[int, _OpenFile] = {}
        self._streams: dict[Key, Iterator[Any]] = {}

    def send(self, reply: object) -> None:
        pickle.dump(reply, self._replies, pickle.HIGHEST_PROTOCOL)
        self._replies.flush()

    def open(
        self, key: Key, name: str, content: bytes | None, opener: Opener, limit: int, descriptor: int = -1
    ) -> None:
        self.name = name
        pixel_limit.set(limit)
        with translating_os_errors(name), ExitStack() as on_failure:
            if content is None:
                with io.FileIO(descriptor):  # opened again, since it shares its position with the parent's
                    raw: Any = io.FileIO(f"/dev/fd/{descriptor}")
            else:
                raw = io.BytesIO(content)
            file = on_failure.enter_context(_WatchedFile(raw, self))
            self._files[key.file] = _OpenFile(file, opener(name, file), limit)
            on_failure.pop_all()
        self._select(key).issue_warnings()

    def describe(self, key: Key) -> dict[str, Any]:
        source = self._select(key)
        return {name: getattr(source, name) for name in _ATTRIBUTES}

    def ask(self, key: Key, method: str) -> Any:
        return getattr(self._select(key), method)()

    def begin(self, key: Key, method: str, arguments: tuple[Any, ...], skipped: int) -> None:
        items = islice(getattr(self._select(key), method)(*arguments), skipped, None)
        self._streams[key] = (... if item is last else item for last, item in pairwise(chain([None], items)))

    def advance(self, key: Key) -> Any:
        """None at the end, and an ellipsis for a frame that is shown again."""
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
            session.send(None)
        return data
