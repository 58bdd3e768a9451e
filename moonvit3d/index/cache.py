"""Parts as a search needs them. Decoding Parquet is slow, so large parts are also kept decoded, in the user's cache.

The cache is derived and optional. Whatever is absent, stale or damaged in it is decoded again.
"""

import hashlib
import json
import os
import shutil
import threading
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from time import timezone, tzname

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from moonvit3d.index.parts import Entry, Floats, Record, join_rows

LIMIT_VARIABLE, _DEFAULT_GB = "MOONVIT3D_CACHE_GB", 8
SMALLEST_PART_BYTES = 2**19  # a smaller one is decoded in a few milliseconds
_BLOCK_BYTES = 2**18  # read and scored while it is in the CPU's cache
_TOLERANCE = 1e-4  # of the sum of a part's scores: far above rounding, and below any difference that matters

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class ScoredPart:
    location: str | None  # where the index was when the part was written
    # For each row:
    scores: Floats
    start_seconds: Doubles
    end_seconds: Doubles
    # For each file:
    joined_paths: bytes  # a million str objects would take more memory than all the rest
    durations: Doubles  # NaN where unknown
    dates: Doubles  # of capture, or else of modification, in seconds since 1970
    edges: NDArray[np.int64]  # its first row; one more at the end

    def paths(self) -> list[str]:
        return self.joined_paths.decode().split("\0") if self.joined_paths else []


def score(entries: Mapping[str, Entry], location: str | None, query: Floats) -> tuple[ScoredPart, Floats]:
    """Also gives the vectors, for `Cache.add`."""
    starts, ends, vectors = join_rows([entry.rows for entry in entries.values()], len(query))
    records = [entry.record for entry in entries.values()]
    scored = ScoredPart(
        location,
        _dot(vectors, query),
        starts,
        ends,
        joined_paths="\0".join(entries).encode(),
        durations=np.array([record.duration for record in records], np.float64),
        dates=np.array([_date(record) for record in records], np.float64),
        edges=np.cumsum([0, *(len(entry.rows.vectors) for entry in entries.values())]),
    )
    return scored, vectors


def _dot(vectors: Floats, query: Floats) -> Floats:
    """A row's score does not depend on its neighbours, and no BLAS threads start."""
    scores: Floats = np.matmul(vectors[:, None], query[:, None])[:, 0, 0]
    return scores


def _date(record: Record) -> float:
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(record.captured or "").timestamp()  # without a zone, it is local time
    return record.stamp.modified_ns / 1e9


@lru_cache(maxsize=8)
def _weights(rows: int) -> Doubles:
    """For Freivalds' check: the weighted sum of the scores must be the score of the weighted sum of the vectors."""
    return 1 + np.arange(rows) * 0.6180339887 % 1


def _entry_of(part: Path) -> Path:
    name = hashlib.sha256(os.fsencode(os.path.realpath(part))).hexdigest()[:32]
    return user_cache_path("moonvit3d") / "index" / name


def forget(part: Path) -> None:
    """Rows that leave an index leave the cache too."""
    with suppress(OSError):
        _entry_of(part).unlink()


class Cache:
    """For one scan of these parts. A file holds a CRC-32, a line of JSON, the small arrays, and then the vectors."""

    def __init__(self, parts: Collection[Path], settings_key: str) -> None:
        try:
            self._limit = float(os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GB) * 1e9
        except ValueError:
            raise ValueError(f"{LIMIT_VARIABLE} must be a number, not {os.environ[LIMIT_VARIABLE]!r}.") from None
        self._parts, self._settings_key = parts, settings_key
        self._lock = threading.Lock()

    def key(self, part: Path) -> str | None:
        """Take it before the part is read. None for a part that is not cached."""
        status = part.stat()
        if status.st_size < SMALLEST_PART_BYTES or self._limit <= 0:
            return None
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return repr((stamp, self._settings_key, timezone, tzname))

    def score(self, part: Path, key: str, query: Floats) -> ScoredPart | None:
        with suppress(OSError, ValueError, MemoryError), _entry_of(part).open("rb", buffering=0) as file:
            crc, size = np.frombuffer(file.read(8), "<u4").tolist()
            small = file.read(min(size, part.stat().st_size))
            if zlib.crc32(small) != crc:
                return None
            line, _, arrays = small.partition(b"\n")
            stored_key, location, rows, files = json.loads(line)
            if stored_key != key:
                return None
            counts = np.cumsum([len(query), rows, rows, files, files, files + 1])
            numbers = np.frombuffer(arrays, count=counts[-1]).copy()
            total, starts, ends, durations, dates, edges, _ = np.split(numbers, counts)

            scores, block = np.empty(rows, np.float32), np.empty((_BLOCK_BYTES // query.nbytes + 1, len(query)), "f4")
            with np.errstate(all="ignore"):
                for first in range(0, rows, len(block)):
                    vectors = block[: rows - first]
                    if file.readinto(vectors.data) != vectors.nbytes:
                        return None
                    scores[first : first + len(block)] = _dot(vectors, query)
                if not abs((scores * _weights(rows)).sum() - (total * query).sum()) < _TOLERANCE:
                    return None
            with suppress(OSError):
                os.utime(file.fileno())
            paths = arrays[8 * counts[-1] :]
            return ScoredPart(location, scores, starts, ends, paths, durations, dates, edges.astype(np.int64))
        return None

    def add(self, part: Path, key: str, scored: ScoredPart, vectors: Floats) -> None:
        """It is written in place, since a file that is cut short fails its checks."""
        total = np.einsum("n,nd->d", _weights(len(vectors)), vectors)
        numbers = total, scored.start_seconds, scored.end_seconds, scored.durations, scored.dates, scored.edges
        line = json.dumps([key, scored.location, len(vectors), len(scored.dates)]).encode()
        small = b"".join([line, b"\n", np.concatenate(numbers, dtype=np.float64).tobytes(), scored.joined_paths])
        entry = _entry_of(part)
        with suppress(OSError), self._lock:
            entry.parent.mkdir(0o700, parents=True, exist_ok=True)
            entry.unlink(missing_ok=True)
            if self._make_room(entry.parent, 8 + len(small) + vectors.nbytes):
                with entry.open("xb") as file:
                    file.writelines([np.array([zlib.crc32(small), len(small)], "<u4").data, small, vectors.data])

    def _make_room(self, folder: Path, size: int) -> bool:
        """The least recently used go, but never this index's own: in a scan, each would be the next one needed."""
        entries = {path: path.stat() for path in folder.iterdir()}
        used = sum(status.st_size for status in entries.values())
        excess = used + size - min(self._limit, (used + shutil.disk_usage(folder).free) / 2)
        if excess > 0:
            others = entries.keys() - map(_entry_of, self._parts)
            for path in sorted(others, key=lambda path: entries[path].st_mtime):
                if excess > 0:
                    path.unlink(missing_ok=True)
                    excess -= entries[path].st_size
        return excess <= 0
