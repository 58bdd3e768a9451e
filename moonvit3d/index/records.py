"""What an index holds: its settings, and for each media file a record and some rows."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moonvit3d.config import ModelIdentity
from moonvit3d.sampling import Sampling

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class IndexSettings:
    """What the vectors of an index are made with."""

    model: ModelIdentity
    sampling: Sampling
    width: int
    outdated: bool = False  # the index has a retired method, and `sampling` holds only the options that its user chose

    def agrees_with(self, other: "IndexSettings") -> bool:
        """Whether their vectors may be in one index. Where the model came from, and its precision, do not count."""
        same_sampling = self.outdated or other.outdated or self.sampling == other.sampling
        return same_sampling and (self.model.fingerprint, self.width) == (other.model.fingerprint, other.width)

    def __str__(self) -> str:
        return f"{self.model} with {self.sampling}"


class Stamp(NamedTuple):
    size: int
    modified_ns: int


class Record(NamedTuple):
    """What is known of a media file."""

    stamp: Stamp
    sha256: str | None = None  # of the content that the rows were made from, if that is known
    duration: float | None = None  # in seconds; 0 for an image
    warnings: tuple[str, ...] = ()  # without the file's name
    captured: str = ""  # ISO 8601, or empty if the file does not say
    middle_seconds: float = 0.0  # from the start of a whole group to its middle frame
    outdated_rows: bool = False  # a retired method made them, so the file is to be embedded again
    outdated_date: bool = False  # an earlier release read it, which knew fewer kinds of date

    @classmethod
    def from_json(cls, size: int, modified_ns: int, *rest: Any) -> "Record":
        record = cls(Stamp(size, modified_ns), *rest)
        return record._replace(warnings=tuple(record.warnings))

    @property
    def size(self) -> int | None:
        """None for rows that were rescued from a damaged part without their record."""
        return self.stamp.size if self.stamp.size >= 0 else None

    def is_missing(self, path: str) -> bool:
        """A file of another size is other content. One with another time may only have been touched or copied."""
        try:
            return self.size not in (os.stat(path).st_size, None)  # noqa: PTH116 (pathlib is slow)
        except OSError:
            return True


class Rows(NamedTuple):
    start_seconds: NDArray[np.float64]
    end_seconds: NDArray[np.float64]
    vectors: Floats

    def cut(self, first: int, stop: int) -> "Rows":
        return Rows._make(column[first:stop] for column in self)


def join_rows(pieces: list[Rows], width: int) -> Rows:
    if not pieces:
        return Rows(np.empty(0), np.empty(0), np.empty((0, width), np.float32))
    return Rows._make(map(np.concatenate, zip(*pieces, strict=True)))


class Entry(NamedTuple):
    record: Record
    rows: Rows
