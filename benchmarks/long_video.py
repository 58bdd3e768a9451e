"""skip_unchanged on a lecture, split_at_cuts on real footage, and scanning a million groups. About 6 minutes.

Usage: python benchmarks/long_video.py [lecture] [cuts] [scan]
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq

from material import CUTS, footage, write_lecture
from measuring import SIGLIP, interleave, publish, ratio, seconds_of, spread
from moonvit3d import Encoder, Sampling, read_frames
from moonvit3d.benchmark.isolation import peak_memory_bytes, reset_peak_memory, run_isolated
from moonvit3d.checkpoints.identity import ModelIdentity
from moonvit3d.index.parts import Rows, Settings, list_parts
from moonvit3d.index.searching import scan as scan_parts
from moonvit3d.index.store import Store
from moonvit3d.preprocess.changes import cell_means, is_cut

SETTINGS = Settings(ModelIdentity("random vectors"), Sampling(), width=768)


def lecture() -> dict[str, Any]:
    """At 64 patches a frame. That shortens the run, and works against skipping, since decoding costs the same."""
    encoder, results = Encoder.from_pretrained(SIGLIP, device="cpu"), {}
    with tempfile.TemporaryDirectory() as folder:
        video = write_lecture(Path(folder) / "lecture.mp4", frames=2000, slides=20)
        for name, skip in (("skipping", True), ("every_group", False), ("skipping_again", True)):
            start = time.perf_counter()
            embedding = encoder.encode(video, Sampling(max_patches=64, skip_unchanged=skip), tokens=False)
            results[name] = {"groups": len(embedding.vectors), "seconds": time.perf_counter() - start}
    skipping = (results["skipping"]["seconds"] + results["skipping_again"]["seconds"]) / 2
    return results | {"speedup": results["every_group"]["seconds"] / skipping}


def cuts() -> dict[str, Any]:
    """Every pair of frames that sampling could make neighbours, so every phase of each rate."""
    results = {}
    for step in (1, 3, 12, 25):
        counts = {"pairs_across_a_cut": 0, "missed": 0, "pairs_within_a_shot": 0, "false": 0}
        for name, starts in CUTS.items():
            cells = [cell_means(frame.pixels) for frame in read_frames(footage(name), Sampling(num_frames=10**6))]
            for index in range(len(cells) - step):
                truth, found = (
                    any(index < cut <= index + step for cut in starts),
                    is_cut(cells[index], cells[index + step]),
                )
                counts["pairs_across_a_cut" if truth else "pairs_within_a_shot"] += 1
                counts["missed" if truth else "false"] += int(found != truth)
        results[f"{step} frames apart"] = counts
    return results


def _scan_in_this_process(folder: Path) -> dict[str, Any]:
    query, parts = np.ones(768, np.float32) / 768**0.5, list_parts(folder)
    ours = partial(scan_parts, parts, SETTINGS, query, 10)

    def plain_pyarrow() -> None:
        for part in parts:
            for chunk in pq.read_table(part, columns=["embedding"])[0].chunks:
                chunk.flatten().to_numpy().reshape(-1, 768) @ query

    before = psutil.Process().memory_info().rss
    reset_peak_memory()
    first, extra = seconds_of(ours), peak_memory_bytes() - before
    seconds = interleave({"search": ours, "pyarrow": plain_pyarrow}, 3)
    return {
        "first_seconds": first,
        "seconds": spread(seconds["search"]),
        "extra_memory_bytes": extra,
        "speedup_over_pyarrow": ratio(seconds["pyarrow"], seconds["search"]),
    }


def scan() -> dict[str, Any]:
    """A million vectors of 768, 3 GB, just written and so in the page cache."""
    vectors = np.random.default_rng(0).standard_normal((5000, 768), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    with tempfile.TemporaryDirectory() as folder:
        store, starts = Store(Path(folder), SETTINGS), 2.0 * np.arange(1000)
        for video in range(1000):
            store.add(f"/videos/{video}.mp4", [0, 0], Rows(starts, starts + 2, vectors[4 * video :][:1000]))
        store.commit()
        return {"rows": store.rows, **run_isolated(partial(_scan_in_this_process, Path(folder)), 10**10)}


if __name__ == "__main__":
    for part in (lecture, cuts, scan):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            publish(f"long-{part.__name__}", part())
