"""What runs in a child of `workers.py`: it opens one file at a time, and answers calls about it."""

import fcntl
import io
import os
import pickle
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from moonvit3d.errors import MediaError
from moonvit3d.media.files import translating_os_errors
from moonvit3d.media.source import Source, pixel_limit

TICK_SECONDS = 0.1
_MAX_PASSES = 16  # over the file in one call; reading beyond that is going in circles
_ATTRIBUTES = ("width", "height", "is_image", "duration", "holds", "recorded", "edited", "own_fps", "tolerance")

Opener = Callable[[str, BinaryIO], Source]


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
        self._open: dict[str, Any] = {}

    def send(self, reply: object) -> None:
        pickle.dump(reply, self._replies, pickle.HIGHEST_PROTOCOL)
        self._replies.flush()

    def open(self, name: str, content: bytes | None, opener: Opener, limit: int, descriptor: int = -1) -> None:
        self.name = name
        pixel_limit.set(limit)
        with translating_os_errors(name):
            if content is None:
                with io.FileIO(descriptor):  # opened again, since it shares its position with the parent's
                    raw: Any = io.FileIO(f"/dev/fd/{descriptor}")
            else:
                raw = io.BytesIO(content)
            self._open["file"] = file = _WatchedFile(raw, self)
            self._open["source"] = source = opener(name, file)
        source.issue_warnings()

    def describe(self) -> dict[str, Any]:
        return {name: getattr(self._open["source"], name) for name in _ATTRIBUTES}

    def ask(self, method: str) -> Any:
        return getattr(self._open["source"], method)()

    def begin(self, method: str, arguments: tuple[Any, ...], skipped: int) -> None:
        self._open["stream"] = islice(getattr(self._open["source"], method)(*arguments), skipped, None)
        self._open["last"] = ...

    def advance(self) -> Any:
        """None at the end, and an ellipsis for a frame that is shown again."""
        last, self._open["last"] = self._open["last"], next(self._open["stream"], None)
        return ... if last is self._open["last"] is not None else self._open["last"]

    def close(self) -> None:
        self._open.pop("stream", None)
        if "file" in self._open:
            self._open["file"].close()
        self._open.clear()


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
