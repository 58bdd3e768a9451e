"""Vectors on labelled video: every method's accuracy and time, and what patch reuse costs on still cameras.

FOOTAGE holds actions/, captions/ and workouts/, each with a labels.csv, and videos in still/. docs/quality.md says
where they come from. About an hour on two cores in float32.

Usage: python benchmarks/quality.py FOOTAGE [template] [labelled] [joint] [siglip2] [still]
"""

import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from material import footage, slide, write_video
from measuring import DTYPE, SIGLIP, interleave, publish, ratio
from moonvit3d import Encoder, Sampling, read_frames
from moonvit3d.evaluation import evaluate, read_labels, score_vectors

SETS = ("actions", "captions", "workouts")
REUSE, EVERY_FRAME = Sampling(frames_apart=True, reuse_patches=True), Sampling(frames_per_group=1)
TEMPLATES = ("{}", "a video of {}", "a photo of {}", "a video of a person {}", "a person doing {}")


def template(folder: Path) -> dict[str, Any]:
    """Chooses the wording on clips that no reported figure uses: the training split of workouts."""
    encoder, examples = (
        Encoder.from_pretrained(SIGLIP, dtype=DTYPE),
        read_labels(folder / "workouts/labels.csv").of_split("train")[1],
    )
    clips = encoder.encode([example.path for example in examples], Sampling(num_frames=1), tokens=False)
    classes = sorted({example.text for example in examples})
    matches = [(index, classes.index(example.text)) for index, example in enumerate(examples)]
    vectors = torch.stack([clip.vector for clip in clips])
    texts = {each: encoder.encode_text([each.format(name) for name in classes]) for each in TEMPLATES}
    return {each: score_vectors("label", vectors, texts[each], matches)["top-1"].value for each in TEMPLATES}


def on_every_set(folder: Path, model: str, sampling: Sampling | None = None, baselines: bool = True) -> dict[str, Any]:
    encoder = Encoder.from_pretrained(model, dtype=DTYPE)
    results = {name: evaluate(folder / name / "labels.csv", encoder, sampling, baselines=baselines) for name in SETS}
    means = {
        same[0].name: statistics.mean(next(iter(method.scores.values())).value for method in same)
        for same in zip(*(result.methods for result in results.values()), strict=True)
    }
    return {"dtype": DTYPE, "mean_top_1": means, **{name: result.to_dict() for name, result in results.items()}}


def labelled(folder: Path) -> dict[str, Any]:
    return on_every_set(folder, SIGLIP)


def joint(folder: Path) -> dict[str, Any]:
    """As `encode` runs by default."""
    return on_every_set(folder, SIGLIP, Sampling(frames_apart=False), baselines=False)


def siglip2(folder: Path) -> dict[str, Any]:
    return on_every_set(folder, "google/siglip2-base-patch16-224", baselines=False)


def write_slides_with_webcam(path: Path, seconds: int) -> Path:
    """A slide every 10 s, with a speaker in a corner who never holds still."""
    faces = [
        Image.fromarray(frame.pixels).resize((160, 120))
        for frame in read_frames(footage("carphone_pristine.mp4"), Sampling(fps=10))
    ]
    frames = []
    for index, face in zip(range(10 * seconds), cycle(faces)):
        picture = Image.fromarray(slide(index // 103))
        picture.paste(face, (470, 230))
        frames.append(np.asarray(picture))
    return write_video(path, frames, fps=10, options={"crf": "26", "preset": "veryfast"})


def still(folder: Path) -> dict[str, Any]:
    """The first 38 s of each video. Wall time includes decoding."""
    encoder, results = Encoder.from_pretrained(SIGLIP, dtype=DTYPE), {}
    with tempfile.TemporaryDirectory() as scratch:
        for video in [
            *sorted((folder / "still").glob("*.mp4")),
            write_slides_with_webcam(Path(scratch) / "webcam.mp4", 38),
        ]:
            vectors = {}

            def encode(sampling: Sampling, video: Path = video, vectors: dict = vectors) -> torch.Tensor:
                vectors[sampling] = encoder.encode(video, replace(sampling, end_seconds=38), tokens=False).vectors
                return vectors[sampling]

            seconds = interleave({"reuse": partial(encode, REUSE), "every frame": partial(encode, EVERY_FRAME)}, 2)
            exact = F.normalize(torch.stack([group.mean(0) for group in vectors[EVERY_FRAME].split(4)]))
            cosines = (vectors[REUSE] * exact).sum(1)
            results[video.stem] = {
                "speedup": ratio(seconds["every frame"], seconds["reuse"]),
                "cosine": {"mean": cosines.mean().item(), "min": cosines.min().item()},
                "groups": len(cosines),
                "groups_with_skip_unchanged": len(encode(Sampling(skip_unchanged=True, max_patches=4))),
            }
    return {"dtype": DTYPE, **results}


if __name__ == "__main__":
    for part in (template, labelled, joint, siglip2, still):
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            publish(f"quality-{part.__name__}", part(Path(sys.argv[1])))
