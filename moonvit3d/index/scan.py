"""Scores every row of an index. Parts are mapped a few at a time, and only scores, times and paths are kept."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from moonvit3d.index.storage import schema
from moonvit3d.index.storage.entries import Floats
from moonvit3d.index.storage.header import HEADER, Header, list_parts, open_part
from moonvit3d.index.storage.parts import Part
from moonvit3d.index.storage.relocation import Relocation

_THREADS = 3  # each maps one part, of about 25 MB


@dataclass(frozen=True)
class ScoredPart:
    # For each row:
    scores: Floats
    start_seconds: NDArray[np.float64]
    end_seconds: NDArray[np.float64]
    # For each file:
    paths: pa.ChunkedArray  # as they are stored
    durations: NDArray[np.float64]  # NaN where unknown
    edges: NDArray[np.int32]  # its first row; one more at the end
    relocation: Relocation


def scan(folder: Path, header: Header, query: Floats) -> list[ScoredPart]:
    if (folder / HEADER).exists():
        Part(folder / HEADER)  # a damaged header could not say which parts are missing
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(
            pool.map(lambda name: _score(open_part(folder, name, header), query), list_parts(folder, header.parts))
        )


def _score(part: Part, query: Floats) -> ScoredPart:
    """Everything is copied, so that the part can be unmapped."""
    table, firsts = part.table, schema.first_rows(part.table)
    return ScoredPart(
        scores=np.einsum("nd,d->n", schema.vectors_of(table), query),  # BLAS would start threads of its own
        start_seconds=table["start_seconds"].to_numpy().copy(),
        end_seconds=table["end_seconds"].to_numpy().copy(),
        paths=table["path"].take(firsts),
        durations=table["duration"].to_numpy()[firsts] if part.is_current else np.full(len(firsts), np.nan),
        edges=np.append(firsts, len(table)).astype(np.int32),
        relocation=Relocation(part.value("location"), part.path.parent),
    )


def stored_vector(folder: Path, header: Header, path: str, seconds: float) -> Floats:
    """The vector of the group of this file that is on screen at that time."""
    for name in list_parts(folder, header.parts):
        part = open_part(folder, name, header)
        relocation = Relocation(part.value("location"), folder)
        stored = (each for each in part.table["path"].unique().to_pylist() if relocation.locate(each) == path)
        if (stored_path := next(stored, None)) is not None:
            starts, ends, vectors = part.entries()[stored_path].rows
            if not starts[0] <= seconds <= ends[-1]:
                raise ValueError(f"{path}: is indexed from {starts[0]:g} to {ends[-1]:g} s, not at {seconds:g} s.")
            vector: Floats = vectors[np.searchsorted(starts, seconds, "right") - 1].copy()
            return vector
    raise ValueError(f"{path}: is not in the index {folder}. Index it, or pass the file itself as the example.")
