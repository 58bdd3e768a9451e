"""One part of an index: a plain Parquet file, whose metadata describes the media files that its rows belong to.

One checksum says whether the part is intact. If it is not, each media file's own CRC says what can still be trusted.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.checks import check_format_version
from moonvit3d.config import ModelIdentity
from moonvit3d.sampling import Sampling

FORMAT, FORMAT_VERSION = "moonvit3d.index", 3
DECODING_ERRORS = (ValueError, OSError, LookupError, TypeError, AttributeError, MemoryError, pa.ArrowException)
_ROW_GROUP_ROWS = 256  # the most that damage to one page takes with it
_BLANK_CHECKSUM = "crc32:--------"
_NUMBERS = ["start_seconds", "end_seconds", "embedding"]

Floats = NDArray[np.float32]


class Stamp(NamedTuple):
    size: int
    modified_ns: int


UNKNOWN_STAMP = Stamp(-1, -1)  # equals no file's, so the file is embedded again


class Record(NamedTuple):
    """What is known of a media file. None is what an earlier format version did not store."""

    stamp: Stamp
    sha256: str | None = None
    duration: float | None = None  # in seconds; 0 for an image
    warnings: tuple[str, ...] = ()  # without the file's name
    captured: str | None = None  # ISO 8601; empty if the file does not say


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


@dataclass(frozen=True)
class IndexSettings:
    """What all vectors of an index are made with."""

    model: ModelIdentity
    sampling: Sampling
    width: int

    @property
    def key(self) -> str:
        """Equal for vectors that may be mixed. Where the model came from, and its precision, do not count."""
        return json.dumps([self.model.fingerprint, self.sampling.to_dict(), self.width], sort_keys=True)

    def __str__(self) -> str:
        return f"{self.model} with {self.sampling}"


def write_part(path: Path, settings: IndexSettings, entries: Mapping[str, Entry], **values: Any) -> None:
    """Whole or not at all. `values` become JSON metadata."""
    counts = np.array([len(entry.rows.vectors) for entry in entries.values()], np.intp)
    firsts, rows = counts.cumsum() - counts, join_rows([entry.rows for entry in entries.values()], settings.width)
    table = pa.table(
        {
            "path": pa.array(list(entries), pa.string()).take(np.arange(len(counts)).repeat(counts)),
            "group": (np.arange(counts.sum()) - firsts.repeat(counts)).astype(np.int32),
            "start_seconds": rows.start_seconds,
            "end_seconds": rows.end_seconds,
            "embedding": pa.FixedSizeListArray.from_arrays(rows.vectors.ravel(), settings.width),
        }
    )
    seed, lines = zlib.crc32(settings.key.encode()), []
    for (name, (record, own)), first in zip(entries.items(), firsts.tolist(), strict=True):
        line = [name, first, first + len(own.vectors), *record.stamp, *record[1:]]
        lines.append(json.dumps([*line, _file_crc(line, own, seed)]))
    values |= {"model": asdict(settings.model), "sampling": settings.sampling.to_dict(), "location": str(path.parent)}
    values["width"] = settings.width
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
    described = {name: json.dumps(value) for name, value in values.items()}
    described["values_crc32"] = json.dumps([_values_crc(described.values()), *described])
    metadata |= described | {"files": "\n".join(lines)}

    sink, small = pa.BufferOutputStream(), table.column_names[:-1]
    options = {"use_dictionary": ["path"], "write_statistics": small, "compression": dict.fromkeys(small, "snappy")}
    with pq.ParquetWriter(sink, table.schema.with_metadata(metadata), **options) as writer:
        writer.write_table(table, row_group_size=_ROW_GROUP_ROWS)
        writer.add_key_value_metadata({"checksum": _BLANK_CHECKSUM})  # a program that rewrites the part drops it
    content = bytearray(sink.getvalue())
    place = _find_checksum(content)
    assert place is not None
    content[place] = _checksum(content, place)
    with atomic_file(path) as staged:
        staged.write_bytes(content)


def _find_checksum(content: bytes | bytearray) -> slice | None:
    """The bytes of the metadata's `checksum` value. No JSON text holds the control bytes that come before it."""
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    match = re.compile(rb"\x08checksum\x18\x0ecrc32:(.{8})", re.DOTALL).search(content, max(footer, 0))
    return slice(*match.span(1)) if match else None


def _checksum(content: bytes | bytearray, place: slice) -> bytes:
    view = memoryview(content)
    return b"%08x" % zlib.crc32(view[place.stop :], zlib.crc32(view[: place.start]))


def _values_crc(texts: Iterable[str]) -> int:
    return zlib.crc32("\n".join(texts).encode())


def _file_crc(line: list[Any], rows: Rows, seed: int) -> int:
    crc = zlib.crc32(json.dumps(line).encode(), seed)
    for column in rows:
        crc = zlib.crc32(np.ascontiguousarray(column).data, crc)
    return crc


class Part:
    """A part in memory. Damage raises nothing here: it shows in `is_intact` and `read`."""

    def __init__(self, path: Path) -> None:
        self.path, self.content = path, path.read_bytes()
        self.metadata: dict[bytes, bytes] = {}  # empty if the footer cannot be read
        self._file = None
        for ignored in (b"", b"ARROW:schema"):  # a second copy of the metadata, which pyarrow insists on parsing
            with suppress(*DECODING_ERRORS):
                content = self.content.replace(ignored, ignored.lower()) if ignored else self.content
                self._file = pq.ParquetFile(pa.BufferReader(content))
                self.metadata = self._file.metadata.metadata or {}
                break
        # Sound Parquet that no index wrote.
        self.is_foreign = self._file is not None and not self.metadata.keys() & {b"format_version", b"sampling"}

        version = self.metadata.get(b"format_version", b"")
        self.version = int(version) if version.isdigit() else 0  # 0 if it cannot be told
        if self.version:
            check_format_version(self.version, FORMAT_VERSION, path)
        place = _find_checksum(self.content)
        self.is_intact = place is not None and self.content[place] == _checksum(self.content, place)
        self.has_checksum = place is not None
        self.is_old = place is None and self.version < FORMAT_VERSION

    def value(self, name: str, default: Any = None) -> Any:
        """One of the values that it was written with."""
        return json.loads(self.metadata[name.encode()]) if name.encode() in self.metadata else default

    def is_metadata_intact(self) -> bool:
        """Whether the values can be trusted, although other bytes have changed. May raise one of `DECODING_ERRORS`."""
        crc, *names = self.value("values_crc32")
        return bool(crc == _values_crc(self.metadata[name.encode()].decode() for name in names))

    def settings(self) -> IndexSettings:
        """Raises one of `DECODING_ERRORS` where they are damaged."""
        options = self.value("sampling")
        options = {"frames_apart": False} | options
        model = ModelIdentity(**self.value("model") | {"quantize": None})
        width = self.value("width") or self._parquet.schema_arrow.field("embedding").type.list_size
        return IndexSettings(model, Sampling.from_stored(options), width)

    def records(self) -> dict[str, tuple[Record, int]]:
        """Each media file's record and number of rows, without decoding any. Only for an intact part."""
        return {line[0]: (_to_record(*line[3:-1]), line[2] - line[1]) for line in self._lines()}

    def named_files(self) -> list[str]:
        """Those of the media files that a damaged part can still name."""
        with suppress(*DECODING_ERRORS):
            return list(self.value("files", {})) if self.is_old else [str(line[0]) for line in self._lines()]
        return []

    def read(self, settings: IndexSettings) -> tuple[dict[str, Entry], bool]:
        """The media files whose rows verify, and whether those are all."""
        if self.is_old:
            return self._read_old(settings.width)
        entries, seed = {}, zlib.crc32(settings.key.encode())
        with suppress(*DECODING_ERRORS):
            rows = join_rows(list(self._row_groups(settings.width)), settings.width)
            for *line, crc in self._lines():
                with suppress(*DECODING_ERRORS):
                    own = rows.cut(line[1], line[2])
                    if self.is_intact or crc == _file_crc(line, own, seed):
                        entries[line[0]] = Entry(_to_record(*line[3:]), own)
            kept = sum(len(entry.rows.vectors) for entry in entries.values())
            return entries, kept == len(rows.vectors) and len(entries) == len(self.metadata[b"files"].splitlines())
        return entries, False

    @property
    def _parquet(self) -> pq.ParquetFile:
        if self._file is None:
            raise ValueError("The footer cannot be read.")
        return self._file

    def _lines(self) -> list[list[Any]]:
        text = self.metadata.get(b"files", b"")
        if self.is_intact:
            return list(json.loads(b"[%s]" % text.replace(b"\n", b",")))
        lines = []
        for line in text.split(b"\n"):
            with suppress(ValueError):
                lines.append(json.loads(line))
        return [line for line in lines if isinstance(line, list) and line]

    def _row_groups(self, width: int) -> Iterator[Rows]:
        """One that cannot be decoded comes as zeros, so that the later rows keep their places."""
        for number in range(self._parquet.num_row_groups):
            count = self._parquet.metadata.row_group(number).num_rows
            count = count if 0 <= count * width <= len(self.content) else _ROW_GROUP_ROWS
            rows = Rows(np.zeros(count), np.zeros(count), np.zeros((count, width), np.float32))
            with suppress(*DECODING_ERRORS):
                decoded = _to_rows(self._parquet.read_row_group(number, _NUMBERS, use_threads=False), width)
                rows = decoded if all(len(column) == count for column in decoded) else rows
            yield rows

    def _read_old(self, width: int) -> tuple[dict[str, Entry], bool]:
        """Version 2 has its rows twice, with one CRC of them all. Version 1 has none, but its vectors have length 1."""
        stored, best = {}, dict[str, Entry]()
        with suppress(*DECODING_ERRORS):
            stored = {name: _to_record(*values) for name, values in self.value("files").items()}
        for is_copy in (False, True):
            with suppress(*DECODING_ERRORS):
                table = self.old_copy().read_all() if is_copy else self._parquet.read(use_threads=False)
                paths, groups, rows = table["path"].to_pylist(), _to_numpy(table["group"]), _to_rows(table, width)
                with np.errstate(all="ignore"):
                    is_unit = np.abs(np.einsum("nd,nd->n", rows.vectors, rows.vectors) - 1) < 1e-4
                firsts = [row for row, name in enumerate(paths) if row == 0 or name != paths[row - 1]]
                entries = {
                    paths[first]: Entry(stored.get(paths[first], Record(UNKNOWN_STAMP)), rows.cut(first, stop))
                    for first, stop in pairwise([*firsts, len(paths)])
                    if is_unit[first:stop].all() and (groups[first:stop] == np.arange(stop - first)).all()
                }
                crc = zlib.crc32("\0".join(paths).encode())
                for column in (groups, *rows):
                    crc = zlib.crc32(column.tobytes(), crc)
                if len(entries) == len(firsts) and (self.version == 1 or crc == self.value("rows_crc32")):
                    return entries, True
                best = max(best, entries, key=len)
        # These look right, and serve until their files can be embedded again.
        return {name: Entry(Record(UNKNOWN_STAMP), entry.rows) for name, entry in best.items()}, False

    def old_copy(self) -> pa.RecordBatchStreamReader:
        """Version 2's second copy of the rows and the metadata, which lies before the first Parquet page."""
        return pa.ipc.open_stream(pa.py_buffer(self.content)[64:])


def _to_record(size: int, modified_ns: int, *rest: Any) -> Record:
    record = Record(Stamp(size, modified_ns), *rest)
    return record._replace(warnings=tuple(record.warnings))


def _to_numpy(column: pa.ChunkedArray) -> Any:
    """Not `to_numpy`, which imports pandas."""
    array = pa.concat_arrays(column.chunks)
    return np.from_dlpack(array.flatten() if pa.types.is_nested(array.type) else array)


def _to_rows(table: pa.Table, width: int) -> Rows:
    if not len(table):
        return join_rows([], width)
    starts, ends, values = (_to_numpy(table[name]) for name in _NUMBERS)
    return Rows(starts, ends, values.reshape(len(table), width))
