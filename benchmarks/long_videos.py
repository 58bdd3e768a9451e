"""What 2,000 frames of a lecture and of a fixed camera cost against one, exactly and skipping. About 3 minutes.

Each video of FOOTAGE/still is sampled at 2 fps, shrunk to 224x126, and looped to that length. The model is K2.5's
architecture with random weights, cut to 2 layers and no projector, in int8. What is skipped depends on the pixels.

Usage: python benchmarks/long_videos.py FOOTAGE
"""

import statistics
import sys
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from measuring import publish, seconds_of
from moonvit3d import Clip, Encoder, MoonViT3D, MoonViT3DConfig, Sampling, plan, read_frames

FRAMES = 2000


def looped(path: Path) -> Clip:
    frames = [np.asarray(Image.fromarray(each.pixels).resize((224, 126))) for each in read_frames(path)]
    return Clip(np.stack(list(islice(cycle(frames), FRAMES))), fps=2)


if __name__ == "__main__":
    model = MoonViT3D(MoonViT3DConfig(num_hidden_layers=2, projector="none")).eval()
    model.quantize_int8()
    encode, groups = partial(Encoder(model).encode, tokens=False), []
    lecture, camera = (looped(Path(sys.argv[1], "still", name)) for name in ("lecture.mp4", "room.mp4"))
    first, skipping = Sampling(end_seconds=0.5), Sampling(skip_unchanged=True)
    runs, results = {"exact": (lecture, None), "lecture": (lecture, skipping), "camera": (camera, skipping)}, {}
    for name, (clip, sampling) in runs.items():
        one_frame = [seconds_of(partial(encode, clip, first)) for _ in range(9)]
        seconds = seconds_of(lambda: groups.append(len(encode(clip, sampling).vectors)))  # noqa: B023
        one_frame += [seconds_of(partial(encode, clip, first)) for _ in range(9)]
        results[name] = {
            "groups": groups[-1],
            "seconds": seconds,
            "over_one_frame": seconds / statistics.median(one_frame),
        }
    whole, one = (plan(lecture, "k2.5", each) for each in (None, first))
    publish(
        "long-videos",
        results | {"at_full_depth": {"flops": whole.flops / one.flops, "tokens": whole.tokens / one.tokens}},
    )
