"""How much of a video does `timeline` label rightly? Usage: timeline.py FOLDER

FOLDER holds clips and a labels.csv with `path` and `label`, with four or more clips of each class. A video is one
clip of every class, shuffled and cut to uneven lengths, so that the joins fall between samples. The threshold and the
smoothing are chosen on two videos, and the result is measured on two others. The texts are the bare class names.
"""

import csv
import random
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from material import write_video
from measuring import SIGLIP, publish
from moonvit3d import Embedding, Encoder, Sampling, read_frames
from moonvit3d.timeline import MIN_SCORE, SMOOTHING, find_segments

FPS, SIZE = 8, (340, 256)
THRESHOLDS = (1e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 0.1, 0.5)
SMOOTHINGS = (0, 0.5, 1, 2, 4, 8)


class Video(NamedTuple):
    truth: list[str]  # the class of each frame
    embedding: Embedding
    logits: np.ndarray  # (groups, classes)


def join_clips(clips: dict[str, Path], path: Path, seed: int) -> list[str]:
    rng, frames, truth = random.Random(seed), [], []
    for label in rng.sample(sorted(clips), len(clips)):
        kept = list(read_frames(clips[label], Sampling(fps=FPS)))[: rng.randint(3 * FPS, 4 * FPS)]
        frames += [np.asarray(ImageOps.pad(Image.fromarray(frame.pixels), SIZE)) for frame in kept]
        truth += [label] * len(kept)
    write_video(path, frames, FPS, options={"crf": "18", "preset": "veryfast"})
    return truth


def share_right(video: Video, classes: list[str], offered: slice, min_score: float, smoothing: float) -> float:
    """Where the true class is not among those offered, the right answer is "none of these"."""
    times = video.embedding.start_seconds.numpy(), video.embedding.end_seconds.numpy()
    segments = find_segments(
        video.logits[:, offered], classes[offered], *times, min_score=min_score, smoothing=smoothing
    )
    said = [next(s.label for s in segments if frame / FPS < s.end_seconds) for frame in range(len(video.truth))]
    expected = [label if label in classes[offered] else None for label in video.truth]
    return float(np.mean([a == b for a, b in zip(said, expected, strict=True)]))


def evaluate(videos: list[Video], classes: list[str], min_score: float, smoothing: float) -> dict[str, float]:
    offers = {"all_labels": [slice(None)], "half_of_the_labels": [slice(0, None, 2), slice(1, None, 2)]}
    return {
        name: round(np.mean([share_right(v, classes, s, min_score, smoothing) for v in videos for s in slices]), 3)
        for name, slices in offers.items()
    }


def main(folder: Path) -> None:
    clips = defaultdict(list)
    with (folder / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            clips[row["label"]].append(folder / row["path"])

    encoder, classes, videos = Encoder.from_pretrained(SIGLIP), sorted(clips), []
    scale, bias = encoder.model.text_encoder_files.scale_and_bias()
    texts = encoder.encode_text(classes)
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(4):
            path = Path(scratch) / f"{number}.mp4"
            truth = join_clips({label: paths[number] for label, paths in clips.items()}, path, seed=number)
            embedding = encoder.encode(path, Sampling(frames_per_group=1), tokens=False)
            videos.append(Video(truth, embedding, scale * (embedding.vectors @ texts.T).double().numpy() + bias))

    tuning, held_out = videos[:2], videos[2:]
    best = max(product(THRESHOLDS, SMOOTHINGS), key=lambda pair: sum(evaluate(tuning, classes, *pair).values()))
    results = {
        "classes": len(classes),
        "held_out_clips": len(held_out) * len(classes),
        "held_out_seconds": sum(len(video.truth) for video in held_out) / FPS,
        "chosen": {"min_score": best[0], "smoothing": best[1]},
        "tuning": evaluate(tuning, classes, *best),
        "held_out": evaluate(held_out, classes, *best),
        "held_out_without_smoothing": evaluate(held_out, classes, best[0], 0),
        "held_out_without_threshold": evaluate(held_out, classes, 0, best[1]),
    }
    publish("timeline", results)
    if best != (MIN_SCORE, SMOOTHING):
        print(f"The package's defaults are {MIN_SCORE} and {SMOOTHING}, not those chosen here.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
