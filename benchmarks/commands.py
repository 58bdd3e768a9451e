"""Whole commands: `index` beside PyAV's decoding alone, and start-up beside importing torch. About 6 minutes.

The video is 40 s of a fixed camera from FOOTAGE/still, enlarged to 1080p at 30 fps with sensor noise, in H.264 with a
key frame every 2 s. The time of `index` on one frame is taken off as its start-up.

Usage: python benchmarks/commands.py FOOTAGE [indexing] [starting]
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from material import write_video
from measuring import interleave, publish, ratio, spread
from moonvit3d import Sampling, read_frames
from moonvit3d.index import Index


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def write_camera(source: Path, path: Path) -> Path:
    grain = np.random.default_rng(0).integers(0, 9, (7, 1080, 1920, 1), np.uint8)
    frames = (
        np.minimum(np.asarray(Image.fromarray(frame.pixels).resize((1920, 1080), Image.Resampling.BILINEAR)), 247)
        + grain[number % 7]
        for number, frame in enumerate(read_frames(source, Sampling(fps=30, end_seconds=40)))
    )
    return write_video(path, frames, fps=30, options={"g": "60", "preset": "veryfast", "crf": "21"})


def indexing(folder: Path, scratch: Path) -> dict[str, Any]:
    video, indexes = write_camera(folder / "still/room.mp4", scratch / "camera.mp4"), []

    def decode() -> None:
        with av.open(video) as container:
            container.streams.video[0].thread_type = "AUTO"
            for _ in container.decode(video=0):
                pass

    def index(*options: object) -> None:
        indexes.append(scratch / f"index-{len(indexes)}")
        python("-m", "moonvit3d", "index", video, "-o", indexes[-1], *options)

    runs = {"default": (), "keyframes_only": ("--keyframes-only",), "start-up": ("--end-seconds", 0.1)}
    seconds = interleave({name: partial(index, *options) for name, options in runs.items()} | {"decoding": decode}, 3)
    results = {"seconds": {name: spread(each) for name, each in seconds.items()}}
    for name, output in zip(("default", "keyframes_only"), indexes, strict=False):
        working = [whole - start for whole, start in zip(seconds[name], seconds["start-up"], strict=True)]
        results[name] = {"rows": Index(output).info().rows, "over_decoding": ratio(working, seconds["decoding"])}
    return results | {"megabits_per_second": video.stat().st_size * 8 / 40e6}


def starting(folder: Path, scratch: Path) -> dict[str, Any]:
    command, index = partial(python, "-m", "moonvit3d"), scratch / "small"
    again = partial(command, "index", Path(__file__).parents[1] / "examples/sample.mp4", "-o", index)
    again()
    commands = {"search": partial(command, "search", index, "a cat"), "info": partial(command, "info", index)}
    seconds = interleave(
        commands | {"index, with nothing to do": again, "torch": partial(python, "-c", "import torch")}, 5
    )
    return {
        name: {"seconds": spread(each), "over_importing_torch": ratio(each, seconds["torch"])}
        for name, each in seconds.items()
    }


if __name__ == "__main__":
    for part in (starting, indexing):
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            with tempfile.TemporaryDirectory() as temporary:
                publish(f"commands-{part.__name__}", part(Path(sys.argv[1]), Path(temporary)))
