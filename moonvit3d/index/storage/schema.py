"""The columns and the metadata of a part, and the way between a table and the entries of its files."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from moonvit3d.config import ModelIdentity
from moonvit3d.index.settings import Settings, sampling_of_version_1
from moonvit3d.index.storage.entries import UNKNOWN_STAMP, Entry, Floats, Record, Rows, Stamp
from moonvit3d.sampling import Sampling

FORMAT = "moonvit3d.index"
FORMAT_VERSION = 2
Metadata = Mapping[bytes, bytes]


def columns(width: int) -> pa.Schema:
    return pa.schema(
        {
            "path": pa.string(),
            "group": pa.int32(),
            "start_seconds": pa.float64(),
            "end_seconds": pa.float64(),
            "embedding": pa.list_(pa.float32(), width),
        }
    )


def to_metadata(settings: Settings, **values: Any) -> dict[str, str]:
    values |= {"model": asdict(settings.model), "sampling": settings.sampling.to_dict()}
    encoded = {name: json.dumps(value) for name, value in values.items()}
    return {"format": FORMAT, "format_version": str(FORMAT_VERSION), **encoded}


def to_settings(metadata: Metadata, width: int) -> Settings:
    options = json.loads(metadata[b"sampling"])
    sampling = sampling_of_version_1(options) if metadata[b"format_version"] == b"1" else Sampling(**options)
    return Settings(ModelIdentity(**json.loads(metadata[b"model"])), sampling, width)


def records_to_json(entries: Mapping[str, Entry]) -> dict[str, list[Any]]:
    return {path: [*entry.record.stamp, *entry.record[1:]] for path, entry in entries.items()}


def to_table(entries: Mapping[str, Entry], width: int) -> pa.Table:
    if not entries:
        return columns(width).empty_table()
    starts, ends, vectors = map(np.concatenate, zip(*(entry.rows for entry in entries.values()), strict=True))
    counts = [len(entry.rows.vectors) for entry in entries.values()]
    paths = pa.array(list(entries)).take(np.repeat(np.arange(len(counts)), counts))
    groups = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
    embeddings = pa.FixedSizeListArray.from_arrays(vectors.ravel(), width)
    return pa.table([paths, groups, starts, ends, embeddings], schema=columns(width))


def to_entries(table: pa.Table, stored_records: Mapping[str, list[Any]]) -> dict[str, Entry]:
    """The rows are views of the table."""
    rows = Rows(table["start_seconds"].to_numpy(), table["end_seconds"].to_numpy(), vectors_of(table))
    firsts = first_rows(table)
    entries = {}
    for path, (first, stop) in zip(
        table["path"].take(firsts).to_pylist(), pairwise([*firsts, len(table)]), strict=True
    ):
        record = _to_record(*stored_records.get(path, UNKNOWN_STAMP))
        entries[path] = Entry(record, Rows._make(column[first:stop] for column in rows))
    return entries


def _to_record(size: int, modified_ns: int, sha256: Any = None, duration: Any = None, warnings: Any = ()) -> Record:
    return Record(Stamp(size, modified_ns), sha256, duration, tuple(warnings))


def first_rows(table: pa.Table) -> Any:
    """Where each file's rows begin."""
    return np.flatnonzero(table["group"].to_numpy() == 0)


def vectors_of(table: pa.Table) -> Floats:
    """(rows, width), without a copy if the table is one chunk."""
    column = table["embedding"]
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    vectors: Floats = array.flatten().to_numpy().reshape(-1, column.type.list_size)
    return vectors


def rows_crc32(table: pa.Table) -> int:
    """Of the values, however they are encoded, so it still holds when another program has written them again."""
    crc = zlib.crc32("\0".join(table["path"].to_pylist()).encode())
    for name in ("group", "start_seconds", "end_seconds"):
        crc = zlib.crc32(table[name].to_numpy().tobytes(), crc)
    return zlib.crc32(vectors_of(table).ravel().data, crc)
