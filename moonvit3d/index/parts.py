"""The index on disk: Parquet parts that describe themselves, so there is no manifest to fall out of step.

All rows of a file are in one part, whose metadata also holds that file's size and modification time. Renaming a
finished part into place is the only commit.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.validation import check_format_version
from moonvit3d.checkpoints.identity import ModelIdentity
from moonvit3d.sampling import Sampling

FORMAT = "moonvit3d.index"
FORMAT_VERSION = 1
PART_ROWS = 8192  # a part is topped up to this many rows; it is also the size of a row group
_READ_ROWS = 256  # a chunk that stays in the cache between being read and being multiplied

Floats = NDArray[np.float32]
Stamp = list[int]  # a file's size, and its modification time in nanoseconds


@dataclass(frozen=True)
class Settings:
    model: ModelIdentity
    sampling: Sampling
    width: int

    @property
    def schema(self) -> pa.Schema:
        columns = {
            "path": pa.string(),
            "group": pa.int32(),
            "start_seconds": pa.float64(),
            "end_seconds": pa.float64(),
            "embedding": pa.list_(pa.float32(), self.width),
        }
        metadata = {
            "format": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "model": json.dumps(asdict(self.model)),
            "sampling": json.dumps(self.sampling.to_dict()),
        }
        return pa.schema(columns, metadata=metadata)

    def match(self, other: "Settings") -> bool:
        """Where the model was loaded from does not matter."""
        ours, theirs = ((each.model.fingerprint, each.model.quantize, each.sampling) for each in (self, other))
        return ours == theirs

    def __str__(self) -> str:
        return f"{self.model}{f' in {self.model.quantize}' if self.model.quantize else ''} with {self.sampling}"


@dataclass(frozen=True)
class Rows:
    """The groups of one file, or of a segment of it."""

    start_seconds: NDArray[np.float64]
    end_seconds: NDArray[np.float64]
    vectors: Floats

    def to_table(self, path: str, settings: Settings) -> pa.Table:
        count = len(self.vectors)
        vectors = pa.FixedSizeListArray.from_arrays(self.vectors.ravel(), settings.width)
        columns = [[path] * count, np.arange(count, dtype=np.int32), self.start_seconds, self.end_seconds, vectors]
        return pa.table(columns, schema=settings.schema)


def part_path(folder: Path, number: int) -> Path:
    return folder / f"part-{number:06d}.parquet"


def list_parts(folder: Path) -> list[Path]:
    return sorted(folder.glob("part-*.parquet"))


def write_part(path: Path, table: pa.Table, settings: Settings, **records: Mapping[str, Any]) -> None:
    """`records` become JSON metadata. Embeddings are stored raw, one page per row group, for `Part.score`."""
    small = ["path", "group", "start_seconds", "end_seconds"]
    options = {"use_dictionary": ["path"], "write_statistics": small, "data_page_size": 2**30}
    compression = dict.fromkeys(small, "snappy") | {"embedding.list.element": "none"}
    with (
        atomic_file(path) as staged,
        pq.ParquetWriter(staged, settings.schema, compression=compression, **options) as writer,
    ):
        writer.write_table(table.cast(settings.schema), row_group_size=PART_ROWS)
        writer.add_key_value_metadata({name: json.dumps(record) for name, record in records.items()})


class Part:
    """An open part. It stays readable even if a running build replaces the file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        try:
            self._parquet = pq.ParquetFile(file)
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"{file.name}: is damaged. Delete it and index again; only its files are redone."
            ) from error
        self._metadata = self._parquet.metadata.metadata or {}
        if self._metadata.get(b"format") != FORMAT.encode():
            raise ValueError(f"{file.name}: is not part of a moonvit3d index. Use a folder of the index's own.")
        check_format_version(self._metadata[b"format_version"].decode(), FORMAT_VERSION, file.name)
        width = self._parquet.schema_arrow.field("embedding").type.list_size
        self.settings = Settings(ModelIdentity(**self.record("model")), Sampling(**self.record("sampling")), width)
        self.rows: int = self._parquet.metadata.num_rows

    def record(self, name: str) -> dict[str, Any]:
        record: dict[str, Any] = json.loads(self._metadata.get(name.encode(), "{}"))
        return record

    def read(self, columns: list[str] | None = None) -> pa.Table:
        return self._parquet.read(columns, use_threads=False)

    def score(self, query: Floats) -> Floats:
        """Every row's dot product with the query."""
        groups = range(self._parquet.num_row_groups if self.rows else 0)
        return np.concatenate([np.empty(0, np.float32), *(self._score_row_group(group, query) for group in groups)])

    def _score_row_group(self, index: int, query: Floats) -> Floats:
        """Decoding a list column costs several times more than reading it. A lone plain page ends with its values
        as a bare matrix, so they are read as that. Unit lengths prove the layout; failing that, pyarrow decodes.
        """
        group = self._parquet.metadata.row_group(index)
        chunk, row_bytes = group.column(group.num_columns - 1), query.nbytes
        start = chunk.data_page_offset + chunk.total_compressed_size - group.num_rows * row_bytes
        if chunk.compression == "UNCOMPRESSED" and not chunk.has_dictionary_page:
            scores, buffer = np.empty(group.num_rows, np.float32), np.empty((_READ_ROWS, len(query)), "<f4")
            for first in range(0, group.num_rows, _READ_ROWS):
                rows = buffer[: group.num_rows - first]
                os.preadv(self._file.fileno(), [rows.data], start + first * row_bytes)
                if first == 0 and not np.allclose(np.einsum("nd,nd->n", rows, rows), 1, atol=1e-4):
                    break
                np.einsum("nd,d->n", rows, query, out=scores[first : first + len(rows)])
            else:
                return scores
        column = self._parquet.read_row_group(index, ["embedding"]).column(0).combine_chunks()
        decoded: Floats = column.flatten().to_numpy().reshape(-1, len(query)) @ query
        return decoded
