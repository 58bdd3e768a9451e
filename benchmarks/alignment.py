"""Does a new projector learn to make a frozen tower readable to a frozen language model? Under 30 minutes on two cores.

SigLIP-base and SmolLM2-135M-Instruct, 2x2 merging, one-word answers about which of 8 things a clip shows.
Each thing is one photo under a moving camera. The split holds out views, not photos: test clips are mirrored, which
no training clip is, and have their own crops, camera paths and brightness.

Usage: python benchmarks/alignment.py
"""

import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from moonvit3d.training.trainer import METRICS, train
from PIL import ImageEnhance, ImageOps

from material import THINGS, moving_view, photo, write_video
from measuring import SIGLIP, publish
from moonvit3d import Sampling
from moonvit3d.training.options import Options
from moonvit3d.vlm import VideoLM

LANGUAGE_MODEL, QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", "What does the clip show? One word."
TRAINING_CLIPS, TEST_CLIPS, SAMPLING = 10, 5, Sampling(max_patches=100)  # clips per thing


def make_clip(folder: Path, thing: str, number: int, mirrored: bool) -> Path:
    rng, picture = random.Random(f"{thing}/{number}"), photo(THINGS[thing])
    margins = [round(rng.uniform(0, 0.15) * side) for side in picture.size * 2]
    picture = ImageEnhance.Brightness(ImageOps.crop(picture, tuple(margins))).enhance(rng.uniform(0.8, 1.2))
    path = np.linspace(rng.random(), rng.random(), 4)
    frames = [moving_view(ImageOps.mirror(picture) if mirrored else picture, (160, 160), progress) for progress in path]
    return write_video(folder / f"{thing}-{number}.mp4", frames, fps=2)


def main(folder: Path) -> None:
    start = time.perf_counter()
    lines = [
        {"question": QUESTION, "answer": thing, "media": make_clip(folder, thing, number, mirrored=False).name}
        for thing in THINGS
        for number in range(TRAINING_CLIPS)
    ]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    recipe = {"steps": 30, "batch_size": 8, "learning_rate": 1e-3}
    where = {"data": folder / "data.jsonl", "output": folder / "pair", "model": SIGLIP, "lm": LANGUAGE_MODEL}
    train(Options(**where, **recipe, sampling=SAMPLING, device="cpu"), progress=True)

    vlm = VideoLM.from_pretrained(folder / "pair", device="cpu")
    truths = [thing for thing in THINGS for _ in range(TEST_CLIPS)]
    clips = [make_clip(folder, thing, TRAINING_CLIPS + index, mirrored=True) for index, thing in enumerate(truths)]
    answers = [vlm.ask(clip, QUESTION, sampling=SAMPLING, max_new_tokens=4) for clip in clips]
    # Decoding is greedy, so the answer given a wrong clip is the one that that clip got.
    wrong = [
        answers[random.Random(i).choice([j for j, other in enumerate(truths) if other != t])]
        for i, t in enumerate(truths)
    ]
    blind = [vlm.ask(None, QUESTION, max_new_tokens=4)] * len(truths)
    said = {"right_video": answers, "wrong_video": wrong, "no_video": blind}
    accuracy = {
        name: float(np.mean([a.lower() == t for a, t in zip(each, truths, strict=True)])) for name, each in said.items()
    }
    losses = [json.loads(line)["loss"] for line in (folder / "pair" / METRICS).read_text().splitlines()]
    run = {"training_clips": len(lines), "held_out_clips": len(truths), "seconds": time.perf_counter() - start}
    publish("alignment", recipe | run | {"accuracy": accuracy, "losses": [round(loss, 3) for loss in losses]})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
