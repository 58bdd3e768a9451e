"""Searching a million rows, of videos and of photos. About 3 minutes, and 4 GB of disk.

Usage: python benchmarks/collection.py [ROWS]. With ROWS, the results are only printed.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq

from measuring import in_own_process, interleave, publish, ratio, seconds_of, spread
from moonvit3d import Sampling
from moonvit3d.benchmark.isolation import PeakMemory
from moonvit3d.config import ModelIdentity
from moonvit3d.index import Index
from moonvit3d.index.header import IndexHeader
from moonvit3d.index.parts import Entry, IndexSettings, Record, Rows, Stamp
from moonvit3d.index.store import Store

WIDTH = 768


def _search_in_this_process(folder: Path) -> dict[str, Any]:
    query = np.ones(WIDTH, np.float32) / WIDTH**0.5

    def ours(**filters: Any) -> None:
        Index(folder).search(like=query, missing=True, **filters)  # the files are made up

    def plain_pyarrow() -> None:
        for part in folder.iterdir():
            for chunk in pq.read_table(part, columns=["embedding"])[0].chunks:
                chunk.flatten().to_numpy().reshape(-1, WIDTH) @ query

    before = psutil.Process().memory_info().rss
    with PeakMemory() as peak:
        first = seconds_of(ours)
    extra = peak.bytes - before
    seconds = interleave({"search": ours, "filtered": partial(ours, under="/media/0"), "pyarrow": plain_pyarrow}, 3)
    return {
        "first_seconds": first,
        "extra_memory_bytes": extra,
        "seconds": spread(seconds["search"]),
        "filtered_seconds": spread(seconds["filtered"]),
        "speedup_over_pyarrow": ratio(seconds["pyarrow"], seconds["search"]),
    }


def search(rows: int, rows_per_file: int) -> dict[str, Any]:
    """The parts are in the page cache. The filter keeps a hundredth of the files. The peer only scores."""
    rng, starts = np.random.default_rng(0), 2.0 * np.arange(rows_per_file)
    settings = IndexSettings(ModelIdentity("random vectors"), Sampling(), WIDTH)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(IndexHeader(Path(folder), settings))
        for file in range(rows // rows_per_file):
            vectors = rng.random((rows_per_file, WIDTH), np.float32) - 0.5
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
            record = Record(Stamp(10**7, 10**18), f"{file:064x}", 2.0 * rows_per_file, captured="2024-06-30T18:00:00")
            store.put(f"/media/{file % 100}/{file}", Entry(record, Rows(starts, starts + 2, vectors)))
        store.commit()
        store.save_header()
        os.sync()  # or the first search would compete with the writing of 3 GB
        size = sum(len(part.read_bytes()) for part in Path(folder).iterdir())  # which fills the page cache
        measured = in_own_process(partial(_search_in_this_process, Path(folder)), 10**10)
    return {"rows": rows, "size_bytes": size, **measured}


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 10**6
    results = {"videos": search(count, rows_per_file=1000), "photos": search(count, rows_per_file=1)}
    print(results) if sys.argv[1:] else publish("collection-search", results)
