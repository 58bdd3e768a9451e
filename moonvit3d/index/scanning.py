"""Reads parts for a search. Vectors are read in place, since pyarrow decodes them far slower than they are scored.

Freivalds' check notices damage at almost no cost: a part stores a weighted sum of its vectors, and the score of that
sum must be the weighted sum of the scores. A part that fails a check here is decoded and verified in full instead.
"""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from moonvit3d._utils.files import when_free
from moonvit3d.index import parts
from moonvit3d.index.header import IndexHeader
from moonvit3d.index.locations import Relocation
from moonvit3d.index.parts import Floats, Record

_BLOCK_BYTES = 2**18  # scored while it is still in the CPU's cache
_ROUNDING = 2e-6  # of one weighted score, with a wide margin


class Scores(NamedTuple):
    values: Floats  # of each row of a part
    summary: parts.Summary | None = None  # of that part, if it passed the checks for being read in place


class OpenPart(NamedTuple):
    # For each row:
    scores: Floats
    start_seconds: NDArray[np.float64]
    end_seconds: NDArray[np.float64]
    vector: Callable[[int], Floats]
    # For each file:
    edges: NDArray[np.intp]  # its first row, and one more at the end
    file: Callable[[int], tuple[str, Record]]  # its stored path and its record, which are parsed on demand
    relocation: Relocation


def score_part(path: Path, header: IndexHeader, query: Floats) -> Scores:
    with when_free(io.FileIO, path) as file, suppress(*parts.DECODING_ERRORS), np.errstate(all="ignore"):
        summary = parts.read_summary(file)
        scores = _score_in_place(file, summary.vector_places, query)
        expected = np.frombuffer(bytes.fromhex(summary.vector_sum), "<f4") @ query.astype(float)
        error = abs((scores * parts.row_weights(len(scores))).sum() - expected)
        if error <= _ROUNDING * len(scores) ** 0.5 and summary.fingerprint == header.settings.model.fingerprint:
            return Scores(scores, summary)
    if (part := header.open_part(path)).has_plain_vectors(len(query)):
        return Scores(_score_in_place(io.BytesIO(part.content), parts.vector_places(part.content, len(query)), query))
    return Scores(_decode(part, header, query).scores)


@contextmanager
def open_scored(path: Path, header: IndexHeader, query: Floats, scores: Scores) -> Iterator[OpenPart]:
    """The files and times that go with these scores. A part that a build has replaced since is scored again."""
    with when_free(io.FileIO, path) as file:
        opened = None
        with suppress(*parts.DECODING_ERRORS):
            if (summary := parts.read_summary(file)) == scores.summary:
                opened = _open_in_place(path, file, summary, scores.values, len(query))
        yield opened or _decode(header.open_part(path), header, query)


def _dot(vectors: Floats, query: Floats) -> Floats:
    """Row by row, so that a score does not depend on the row's neighbours and no BLAS threads start."""
    scores: Floats = np.matmul(vectors[:, None], query[:, None])[:, 0, 0]
    return scores


def _score_in_place(file: io.FileIO | io.BytesIO, places: list[tuple[int, int]], query: Floats) -> Floats:
    scores, block = [], np.empty((_BLOCK_BYTES // query.nbytes + 1, len(query)), "<f4")
    for offset, rows in places:
        file.seek(offset)
        for first in range(0, rows, len(block)):
            vectors = block[: rows - first]
            if file.readinto(vectors.data) != vectors.nbytes:
                raise ValueError("The part is cut short.")
            scores.append(_dot(vectors, query))
    return np.concatenate([np.empty(0, np.float32), *scores])


def _open_in_place(path: Path, file: io.FileIO, summary: parts.Summary, scores: Floats, width: int) -> OpenPart | None:
    parquet = pq.ParquetFile(file, pre_buffer=False)
    metadata = parquet.metadata.metadata
    groups, starts, ends = map(parts.to_numpy, parquet.read(parts.SMALL_COLUMNS[1:], use_threads=False).columns)
    if parts.crc32([metadata[b"files"], metadata[b"location"], groups, starts, ends]) != summary.listing_crc32:
        return None
    lines = metadata[b"files"].split(b"\n")

    def vector(row: int) -> Floats:
        group, within = divmod(row, parts.ROW_GROUP_ROWS)
        file.seek(summary.vector_places[group][0] + 4 * width * within)
        return np.frombuffer(file.read(4 * width), "<f4")

    def media_file(number: int) -> tuple[str, Record]:
        name, _, _, *fields, _ = json.loads(lines[number])
        return name, Record.from_json(*fields)

    edges = np.append(np.flatnonzero(groups == 0), len(groups))
    relocation = Relocation(json.loads(metadata[b"location"]), path.parent)
    return OpenPart(scores, starts, ends, vector, edges, media_file, relocation)


def _decode(part: parts.Part, header: IndexHeader, query: Floats) -> OpenPart:
    entries = part.read_all(header.settings)
    starts, ends, vectors = parts.join_rows([entry.rows for entry in entries.values()], len(query))
    edges = np.cumsum([0, *(len(entry.rows.vectors) for entry in entries.values())])
    files = [(name, entry.record) for name, entry in entries.items()]
    return OpenPart(_dot(vectors, query), starts, ends, vectors.__getitem__, edges, files.__getitem__, part.relocation)
