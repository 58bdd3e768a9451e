"""Reads and writes one part. All rows of a file are in one part, whose metadata also holds that file's record."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.checks import check_format_version
from moonvit3d.index.settings import Settings
from moonvit3d.index.storage import arrow_block, schema
from moonvit3d.index.storage.entries import Entry

_DECODING_ERRORS = (ValueError, OSError, KeyError, TypeError, pa.ArrowException)


class DamagedPartError(ValueError):
    def __init__(self, path: Path, state: str = "is damaged") -> None:
        super().__init__(f"{path}: {state}. Run `moonvit3d index -o {path.parent}`, which redoes only what it held.")


class ForeignPartError(ValueError):
    pass


def part_name(number: int) -> str:
    return f"part-{number:06d}.parquet"


def write_part(path: Path, settings: Settings, entries: Mapping[str, Entry], **values: Any) -> None:
    """`values` become JSON metadata. The Arrow block has them too, so that a search need not parse the records."""
    table = schema.to_table(entries, settings.width)
    values["location"] = str(path.parent)
    durations = np.array([entry.record.duration for entry in entries.values()], np.float64)  # None is NaN
    counts = np.array([len(entry.rows.vectors) for entry in entries.values()], np.intp)
    block = table.append_column("duration", [durations.repeat(counts)])

    records = {"files": schema.records_to_json(entries), "rows_crc32": schema.rows_crc32(table)}
    described = table.schema.with_metadata(schema.to_metadata(settings, **values, **records))
    small = [name for name in table.column_names if name != "embedding"]
    options = {"use_dictionary": ["path"], "write_statistics": small, "compression": dict.fromkeys(small, "snappy")}
    with atomic_file(path) as staged:
        with pa.OSFile(str(staged), "w") as sink, pq.ParquetWriter(sink, described, **options) as writer:
            arrow_block.write_block(sink, block.replace_schema_metadata(schema.to_metadata(settings, **values)))
            writer.write_table(table)
        arrow_block.write_checksum(staged)


class Part:
    """A part that has been mapped and checked. It stays readable even if a running build replaces the file.

    Attributes:
        table: The five columns, and `duration` unless the part is plain Parquet.
        is_current: Whether it is as this release writes it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with pa.memory_map(str(path)) as file:
                self._content = file.read_buffer()
        except FileNotFoundError:
            raise DamagedPartError(path, "is missing") from None

        try:
            block = arrow_block.read_block(self._content) if len(self._content) > 64 else None
            self._metadata = self._footer_metadata() if block is None else block.schema.metadata
        except _DECODING_ERRORS as error:
            raise DamagedPartError(path) from error
        if self._metadata.get(b"format") != schema.FORMAT.encode():
            raise ForeignPartError(f"{path}: is not part of a moonvit3d index. Use a folder of the index's own.")
        version = self._metadata.get(b"format_version", b"").decode(errors="replace")
        check_format_version(version, schema.FORMAT_VERSION, path)

        try:
            self.table = self._decode() if block is None else block
            self.settings = schema.to_settings(self._metadata, self.table["embedding"].type.list_size)
        except (*_DECODING_ERRORS, AttributeError) as error:
            raise DamagedPartError(path) from error
        self.version, self.is_current = int(version), block is not None

    def value(self, name: str, default: Any = None) -> Any:
        """One of the `values` that it was written with."""
        return json.loads(self._metadata[name.encode()]) if name.encode() in self._metadata else default

    def entries(self) -> dict[str, Entry]:
        return schema.to_entries(self.table, json.loads(self._footer_metadata().get(b"files", "{}")))

    def _footer_metadata(self) -> schema.Metadata:
        return pq.read_metadata(pa.BufferReader(self._content)).metadata or {}

    def _decode(self) -> pa.Table:
        """Version 1 has no checksum, so its rows are held to what is known of them."""
        table = pq.ParquetFile(pa.BufferReader(self._content)).read(use_threads=False).combine_chunks()
        vectors, crc = schema.vectors_of(table), self.value("rows_crc32")
        with np.errstate(all="ignore"):
            unit_length = np.allclose(np.einsum("nd,nd->n", vectors, vectors), 1, atol=1e-4)
        entries = schema.to_entries(table, self.value("files", {}))
        rebuilt = schema.to_table(entries, vectors.shape[1])  # differs unless each file's rows are together, in order
        if not unit_length or schema.rows_crc32(table) != schema.rows_crc32(rebuilt):
            raise arrow_block.ChecksumError
        if crc is not None and crc != schema.rows_crc32(table):
            raise arrow_block.ChecksumError
        return table


def salvage_paths(path: Path) -> list[str]:
    """The files that a damaged part held, if its footer can still be read."""
    try:
        return list(json.loads(pq.read_metadata(path).metadata[b"files"]))
    except _DECODING_ERRORS:
        return []
