"""Searching a million rows. About 2 minutes, and 7 GB of disk.

Usage: python benchmarks/collection.py
"""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq

from measuring import in_own_process, interleave, publish, ratio, seconds_of, spread
from moonvit3d import Sampling
from moonvit3d.benchmark.isolation import peak_memory_bytes, reset_peak_memory
from moonvit3d.config import ModelIdentity
from moonvit3d.index import Index
from moonvit3d.index.header import IndexHeader
from moonvit3d.index.records import Entry, IndexSettings, Record, Rows, Stamp
from moonvit3d.index.store import Store

WIDTH = 768


def _search_in_this_process(folder: Path) -> dict[str, Any]:
    query = np.ones(WIDTH, np.float32) / WIDTH**0.5

    def ours() -> None:
        Index(folder).search(like=query)

    def plain_pyarrow() -> None:
        for part in folder.iterdir():
            for chunk in pq.read_table(part, columns=["embedding"])[0].chunks:
                chunk.flatten().to_numpy().reshape(-1, WIDTH) @ query

    before = psutil.Process().memory_info().rss
    reset_peak_memory()
    first, first_extra = seconds_of(ours), peak_memory_bytes() - before
    reset_peak_memory()
    ours()
    extra = peak_memory_bytes() - before
    seconds = interleave({"search": ours, "pyarrow": plain_pyarrow}, 3)
    return {
        "first_seconds": first,
        "first_extra_memory_bytes": first_extra,
        "seconds": spread(seconds["search"]),
        "extra_memory_bytes": extra,
        "speedup_over_pyarrow": ratio(seconds["pyarrow"], seconds["search"]),
    }


def search() -> dict[str, Any]:
    """A million vectors of 768, in the page cache. The first search fills ours. The peer only scores."""
    vectors = np.random.default_rng(0).standard_normal((5000, WIDTH), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    header, starts = (
        IndexHeader(IndexSettings(ModelIdentity("random vectors"), Sampling(), WIDTH)),
        2.0 * np.arange(1000),
    )
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        store = Store(Path(folder), header)
        for video in range(1000):
            rows = Rows(starts, starts + 2, vectors[4 * video :][:1000])
            store.put(f"/videos/{video}.mp4", Entry(Record(Stamp(0, 0), duration=2000.0), rows))
        store.commit()
        store.save_header()
        about = Index(folder).info()
        measured = in_own_process(partial(_search_in_this_process, Path(folder)), 10**10)
    return {"rows": about.rows, "size_bytes": about.size_bytes, **measured}


if __name__ == "__main__":
    publish("collection-search", search())
