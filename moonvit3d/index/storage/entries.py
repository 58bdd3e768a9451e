"""What an index holds about one file."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Stamp(NamedTuple):
    size: int
    modified_ns: int


UNKNOWN_STAMP = Stamp(-1, -1)  # equals no file's, so the file is embedded again


class Record(NamedTuple):
    stamp: Stamp
    sha256: str | None = None  # version 1 has none
    duration: float | None = None  # in seconds; 0 for an image, and None in version 1
    warnings: tuple[str, ...] = ()  # without the file's name


class Rows(NamedTuple):
    """The groups of one file, or of a segment of it."""

    start_seconds: NDArray[np.float64]
    end_seconds: NDArray[np.float64]
    vectors: Floats


@dataclass(frozen=True)
class Entry:
    record: Record
    rows: Rows


def stamp_of(path: str) -> Stamp:
    status = Path(path).stat()
    return Stamp(status.st_size, status.st_mtime_ns)


def sha256_of(path: str) -> str | None:
    """None for what cannot be read, which is reported when its turn to be embedded comes."""
    try:
        if not Path(path).is_file():  # a pipe would block
            return None
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
