"""Searching a million rows, and running `index` again on 20,000 unchanged files. About 3 minutes, and 7 GB of disk.

Usage: python benchmarks/collection.py [search] [rerun]
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq
from PIL import Image

from measuring import in_own_process, interleave, publish, ratio, seconds_of, spread
from moonvit3d import Encoder, MoonViT3D, MoonViT3DConfig, Sampling
from moonvit3d.benchmark.isolation import peak_memory_bytes, reset_peak_memory
from moonvit3d.config import ModelIdentity
from moonvit3d.index import Index, build_index
from moonvit3d.index.parts import Entry, IndexSettings, Record, Rows, Stamp
from moonvit3d.index.store import IndexHeader, Store

WIDTH, FILES = 768, 20_000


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


def rerun() -> dict[str, Any]:
    """The model has no part in a rerun, so it has one layer. The peer lists the files and reads their stamps."""
    config = MoonViT3DConfig(hidden_size=WIDTH, intermediate_size=8, num_hidden_layers=1, num_attention_heads=12)
    with tempfile.TemporaryDirectory() as scratch:
        library, folder = Path(scratch) / "library", Path(scratch) / "index"
        for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (FILES, 28, 28, 3), np.uint8)):
            (album := library / f"{number // 200}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(album / f"{number}.jpg")
        assert build_index(library, folder, Encoder(MoonViT3D(config))).indexed == FILES

        command = [sys.executable, "-m", "moonvit3d", "index", library, "-o", folder]
        contenders = {
            "function": lambda: build_index(library, folder),
            "command": partial(subprocess.run, command, check=True, capture_output=True),
            "listing": lambda: [path.stat() for path in library.rglob("*")],
        }
        seconds = interleave(contenders, 3)
        assert build_index(library, folder).unchanged == FILES
    return {
        "files": FILES,
        "seconds": {name: spread(values) for name, values in seconds.items()},
        "function_over_listing": ratio(seconds["function"], seconds["listing"]),
    }


if __name__ == "__main__":
    for part in (search, rerun):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            publish(f"collection-{part.__name__}", part())
