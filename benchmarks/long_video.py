"""What 2,000 frames cost in units of one frame, and how well split_at_cuts finds cuts. About 20 minutes.

FOOTAGE is the folder that quality.py takes.

Usage: python benchmarks/long_video.py FOOTAGE [cost] [cuts]
"""

import statistics
import sys
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from PIL import Image

from material import CUTS, footage
from measuring import DTYPE, SIGLIP, publish, seconds_of
from moonvit3d import Clip, Encoder, Sampling, read_frames
from moonvit3d.preprocess.changes import cell_means, is_cut

FRAMES = 2000
SAVING = Sampling(frames_apart=True, reuse_patches=True, skip_unchanged=True)


def cost(folder: Path) -> dict[str, Any]:
    """Each video is sampled at 2 fps and repeated up to FRAMES. The time is from decoded frames to vectors.

    Repeating flatters nothing: skipping looks back one group, and reuse stays inside a group.
    """
    videos = {path.stem: [path] for path in sorted((folder / "still").glob("*.mp4"))}
    videos["moving"] = sorted((folder / "actions").rglob("*.mp4"))
    encoder, results = Encoder.from_pretrained(SIGLIP, device="cpu", dtype=DTYPE), {}
    for name, paths in videos.items():
        size = next(read_frames(paths[0])).pixels.shape[1::-1]
        frames = [Image.fromarray(frame.pixels).resize(size) for path in paths for frame in read_frames(path)]
        first = partial(encoder.encode, Clip(frames[:1], fps=2), tokens=False)
        one_frame = [seconds_of(first) for _ in range(5)]
        start = time.perf_counter()
        groups = len(encoder.encode(Clip(islice(cycle(frames), FRAMES), fps=2), SAVING, tokens=False).vectors)
        seconds = time.perf_counter() - start
        one_frame += [seconds_of(first) for _ in range(5)]
        results[name] = {
            "distinct_frames": len(frames),
            "groups_encoded": groups,
            "seconds": seconds,
            "over_one_frame": seconds / statistics.median(one_frame),
        }
    return {"frames": FRAMES, "dtype": DTYPE, **results}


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
    for name, part in {"cost": partial(cost, Path(sys.argv[1])), "cuts": cuts}.items():
        if name in sys.argv[2:] or len(sys.argv) == 2:
            publish(f"long-{name}", part())
