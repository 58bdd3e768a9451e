"""One part of an index: a plain Parquet file, whose metadata describes the media files that its rows belong to.

One checksum says whether the part is intact. If it is not, each media file's own CRC says what can still be trusted.
"""

import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from moonvit3d._utils.atomic import atomic_file
from moonvit3d.config import ModelIdentity
from moonvit3d.index.locations import Relocation, size_of
from moonvit3d.sampling import Sampling

FORMAT, FORMAT_VERSION = "moonvit3d.index", 4
DECODING_ERRORS = (ValueError, OSError, LookupError, TypeError, AttributeError, MemoryError, pa.ArrowException)
ROW_GROUP_ROWS = 256  # the most that damage to one page takes with it
SMALL_COLUMNS = ["path", "group", "start_seconds", "end_seconds"]
_WRITER_OPTIONS = {
    "use_dictionary": ["path"],
    "write_statistics": SMALL_COLUMNS,
    "compression": dict.fromkeys(SMALL_COLUMNS, "snappy"),
    "data_page_size": 2**30,  # a row group's vectors are one plain page
}
_CHECKSUM = re.compile(rb"\x08checksum\x18\x0ecrc32:(.{8})", re.DOTALL)  # no JSON text holds these control bytes

Floats = NDArray[np.float32]


class DamagedPartError(ValueError):
    def __init__(self, path: Path, state: str = "is damaged") -> None:
        super().__init__(f"{path}: {state}. Run `moonvit3d index -o {path.parent}`, which saves what it can.")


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
    outdated_date: bool = False  # the date is to be read again, since earlier releases missed some kinds

    @classmethod
    def from_json(cls, size: int, modified_ns: int, *rest: Any) -> "Record":
        record = cls(Stamp(size, modified_ns), *rest)
        return record._replace(warnings=tuple(record.warnings))

    @property
    def size(self) -> int | None:
        """None for rows that were rescued from a damaged part without their record."""
        return self.stamp.size if self.stamp.size >= 0 else None

    def is_missing(self, path: str) -> bool:
        """Whether the file is absent or has another size. Another time may only mean that it was touched."""
        return (size := size_of(path)) is None or self.size not in (size, None)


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


class Summary(NamedTuple):
    """What a search needs to score a part without parsing its footer, which is slow when it lists many files."""

    fingerprint: str
    vector_places: list[tuple[int, int]]  # each row group's offset and number of vectors
    vector_sum: str  # float32 in hex, weighted by `row_weights`
    listing_crc32: int  # of the files and times


def write_part(path: Path, settings: IndexSettings, entries: Mapping[str, Entry], **values: Any) -> None:
    """Write it whole or not at all. `values` become JSON metadata."""
    counts = np.array([len(entry.rows.vectors) for entry in entries.values()], np.intp)
    firsts, rows = counts.cumsum() - counts, join_rows([entry.rows for entry in entries.values()], settings.width)
    groups = (np.arange(counts.sum()) - firsts.repeat(counts)).astype(np.int32)
    paths = pa.array(list(entries), pa.string()).take(np.arange(len(counts)).repeat(counts))
    vectors = pa.FixedSizeListArray.from_arrays(rows.vectors.ravel(), settings.width)
    table = pa.table([paths, groups, rows.start_seconds, rows.end_seconds, vectors], [*SMALL_COLUMNS, "embedding"])

    lines = []
    for (name, (record, own)), first in zip(entries.items(), firsts.tolist(), strict=True):
        line = [name, first, first + len(own.vectors), *record.stamp, *record[1:]]
        lines.append(json.dumps([*line, crc32([settings.model.fingerprint, json.dumps(line), *own])]))
    values |= asdict(settings) | {"sampling": settings.sampling.to_dict(), "location": str(path.parent)}
    metadata = {name: json.dumps(value) for name, value in values.items()}
    metadata["values_crc32"] = json.dumps([crc32(["\n".join(metadata.values())]), *metadata])
    metadata |= {"format": FORMAT, "format_version": str(FORMAT_VERSION), "files": "\n".join(lines)}

    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema.with_metadata(metadata), **_WRITER_OPTIONS) as writer:
        writer.write_table(table, row_group_size=ROW_GROUP_ROWS)
        writer.add_key_value_metadata({"checksum": "crc32:--------"})  # a program that rewrites the part drops it
    content = bytearray(sink.getvalue())

    vector_sum = np.einsum("n,nd->d", row_weights(len(groups)), rows.vectors).astype("<f4").tobytes().hex()
    listing_crc = crc32([metadata["files"], metadata["location"], groups, *rows[:2]])
    summary = Summary(settings.model.fingerprint, vector_places(content, settings.width), vector_sum, listing_crc)
    text, footer = json.dumps(summary).encode(), _footer_start(content)
    content[footer:footer] = text + len(text).to_bytes(4, "little")  # Parquet readers skip what is before the footer
    place = find_checksum(content)
    assert place is not None
    content[place] = _checksum(content, place)
    with atomic_file(path) as staged:
        staged.write_bytes(content)


def vector_places(content: bytes | bytearray, width: int) -> list[tuple[int, int]]:
    """A row group's vectors are one plain page, so they are the last bytes of their column chunk."""
    footer, places = pq.read_metadata(pa.BufferReader(content)), []
    for group in map(footer.row_group, range(footer.num_row_groups)):
        chunk = group.column(len(SMALL_COLUMNS))
        end = chunk.data_page_offset + chunk.total_compressed_size
        places.append((end - 4 * width * group.num_rows, group.num_rows))
    return places


def read_summary(file: FileIO) -> Summary:
    """Raises one of `DECODING_ERRORS` where there is none."""
    file.seek(-8, os.SEEK_END)
    end = file.seek(-12 - int.from_bytes(file.read(4), "little"), os.SEEK_END)
    start = file.seek(end - int.from_bytes(file.read(4), "little"))
    return Summary(*json.loads(file.read(end - start)))


def crc32(pieces: Iterable[Any]) -> int:
    """Of texts, bytes and contiguous arrays, one after another."""
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece.encode() if isinstance(piece, str) else piece, crc)
    return crc


@lru_cache(maxsize=8)
def row_weights(rows: int) -> NDArray[np.float64]:
    """For `vector_sum`. They differ so that swapped rows show, and alternate in sign so that rounding cancels."""
    numbers = np.arange(rows)
    return (1 + numbers * 0.6180339887 % 1) * (1 - 2 * (numbers % 2))


def _footer_start(content: bytes | bytearray) -> int:
    return max(0, len(content) - 8 - int.from_bytes(content[-8:-4], "little"))


def find_checksum(content: bytes | bytearray) -> slice | None:
    """Where the value of the metadata's `checksum` lies."""
    match = _CHECKSUM.search(content, _footer_start(content))
    return slice(*match.span(1)) if match else None


def _checksum(content: bytes | bytearray, place: slice) -> bytes:
    view = memoryview(content)
    return b"%08x" % crc32([view[: place.start], view[place.stop :]])


class Part:
    """A part in memory, as `versions.load_part` gives it. Only `read_all` raises an error for damage."""

    def __init__(self, path: Path, version: int, content: bytes, parquet: Any, metadata: dict[bytes, bytes]) -> None:
        """If the footer cannot be read, `parquet` is None and `metadata` is empty."""
        self.path, self.version, self.content, self._parquet, self._metadata = path, version, content, parquet, metadata
        self.is_foreign = parquet is not None and not metadata.keys() & {b"format_version", b"sampling"}
        place = find_checksum(content)  # a part that another program wrote again has none
        self.is_intact = place is not None and content[place] == _checksum(content, place)
        self.fails_checksum = place is not None and not self.is_intact

        # What it was written with. Both stay empty if that cannot be trusted.
        self.values: dict[str, Any] = {}
        self.settings: IndexSettings | None = None
        with suppress(*DECODING_ERRORS):
            values = self._read_values()
            model, sampling = ModelIdentity(**values["model"] | {"quantize": None}), Sampling(**values["sampling"])
            self.values, self.settings = values, IndexSettings(model, sampling, values["width"], values["outdated"])
        self.relocation = Relocation(self.values.get("location"), path.parent)

    def _read_values(self) -> dict[str, Any]:
        crc, *names = json.loads(self._metadata[b"values_crc32"])
        texts = [self._metadata[name.encode()] for name in names]
        return dict(zip(names, map(json.loads, texts), strict=True)) if crc == crc32([b"\n".join(texts)]) else {}

    def has_plain_vectors(self, width: int) -> bool:
        """Whether `vector_places` holds for it."""
        return self.is_intact

    def doubtful_values(self) -> Iterable[dict[str, Any]]:
        """What can still be read of the paths and exclusions in a damaged header."""
        return []

    def records(self) -> dict[str, tuple[Record, int]]:
        """Each media file's record and number of rows, without decoding any. Only for an intact part."""
        return {line[0]: (self._record(line[3:-1]), line[2] - line[1]) for line in self._lines()}

    def named_files(self) -> list[str]:
        """The paths of its media files, as far as damage has left them readable."""
        return [str(line[0]) for line in self._lines()]

    def read(self, settings: IndexSettings) -> tuple[dict[str, Entry], bool]:
        """The media files whose rows verify, and whether those are all."""
        entries = {}
        with suppress(*DECODING_ERRORS):
            rows, seed = join_rows(list(self._row_groups(settings.width)), settings.width), self._seed(settings)
            for *line, crc in self._lines():
                with suppress(*DECODING_ERRORS):
                    own = rows.cut(line[1], line[2])
                    if self.is_intact or crc == crc32([seed, json.dumps(line), *own]):
                        entries[line[0]] = Entry(self._record(line[3:]), own)
            kept = sum(len(entry.rows.vectors) for entry in entries.values())
            return entries, kept == len(rows.vectors) and len(entries) == len(self._metadata[b"files"].splitlines())
        return entries, False

    def read_all(self, settings: IndexSettings) -> dict[str, Entry]:
        entries, is_whole = self.read(settings)
        if not is_whole:
            raise DamagedPartError(self.path)
        return entries

    def _seed(self, settings: IndexSettings) -> str:
        """What each file's CRC begins with, so that another model's rows never verify."""
        return settings.model.fingerprint

    def _record(self, fields: list[Any]) -> Record:
        return Record.from_json(*fields)

    def _lines(self) -> list[list[Any]]:
        text = self._metadata.get(b"files", b"")
        if self.is_intact:
            return list(json.loads(b"[%s]" % text.replace(b"\n", b",")))
        lines = []
        for line in text.split(b"\n"):
            with suppress(ValueError):
                lines.append(json.loads(line))
        return [line for line in lines if isinstance(line, list) and line]

    def _row_groups(self, width: int) -> Iterator[Rows]:
        """A row group that cannot be decoded comes as zeros, so that the later rows keep their places."""
        for number in range(self._parquet.num_row_groups):
            count = self._parquet.metadata.row_group(number).num_rows
            count = count if 0 <= count * width <= len(self.content) else ROW_GROUP_ROWS  # it may be damaged
            rows = Rows(np.zeros(count), np.zeros(count), np.zeros((count, width), np.float32))
            with suppress(*DECODING_ERRORS):
                table = self._parquet.read_row_group(number, [*SMALL_COLUMNS[2:], "embedding"], use_threads=False)
                decoded = to_rows(table, width)
                rows = decoded if all(len(column) == count for column in decoded) else rows
            yield rows


def to_numpy(column: pa.ChunkedArray) -> Any:
    """pyarrow's own `to_numpy` imports pandas."""
    array = pa.concat_arrays(column.chunks)
    return np.from_dlpack(array.flatten() if pa.types.is_nested(array.type) else array)


def to_rows(table: pa.Table, width: int) -> Rows:
    if not len(table):
        return join_rows([], width)
    starts, ends, values = (to_numpy(table[name]) for name in ("start_seconds", "end_seconds", "embedding"))
    return Rows(starts, ends, values.reshape(len(table), width))
