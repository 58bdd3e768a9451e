"""skip_unchanged on a lecture, and split_at_cuts on real footage. About 5 minutes.

Usage: python benchmarks/long_video.py [lecture] [cuts]
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from material import CUTS, footage, write_lecture
from measuring import SIGLIP, publish
from moonvit3d import Encoder, Sampling, read_frames
from moonvit3d.preprocess.changes import cell_means, is_cut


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


if __name__ == "__main__":
    for part in (lecture, cuts):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            publish(f"long-{part.__name__}", part())
