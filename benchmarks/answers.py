"""How well `ask` and `decide` answer on labelled video, beside frames apart, letters and stock SmolVLM2.

FOOTAGE holds actions/ (labels.csv: path,label), captions/ (path,caption) and still/. docs/quality.md describes them.
Of each labelled clip, the four frames of its middle 2 seconds are used. Times are the CPU time of this process on one
thread. About 45 minutes; with --cache, a run goes on where the last one stopped.

Usage: python benchmarks/answers.py FOOTAGE [--cockatoo cockatoo.mp4] [--cache FOLDER] [--parts choices captions ...]
"""

import argparse
import csv
import json
import random
import re
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageEnhance

from measuring import DTYPE, SMOLVLM2, publish, spread
from moonvit3d import Embedding, Sampling, pack, read_frames
from moonvit3d.vlm import AnswerLoss, Choice, MediaPlaceholder, Score, VideoLM, YesNo
from moonvit3d.vlm.questions import Question, Wording
from stock_smolvlm import Stock, sampled_clip

SMOLVLM2_500M = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
ON_A_CPU = Sampling(max_patches=448)
METHODS = {
    "default": replace(ON_A_CPU, split_at_motion=True),
    "apart": replace(ON_A_CPU, frames_per_group=1),
}
MIDDLE = {"start_seconds": 1, "end_seconds": 3}
DOING, DESCRIBE = "What is the person doing?", "Describe this video in one sentence."
CHOSEN_ON = 40  # the first clips of `five_way`, on which the wording of `Choice` was chosen
BESIDE_STOCK = 20  # clips of captions/
BIRD_QUESTIONS = ("What animal is this?", "What animal is in the video?", DESCRIBE)


class Lettered(Choice):
    """The usual alternative: the options are listed with letters, and the letter is read."""

    def _wording(self) -> Wording:
        letters = dict(zip(self.options, "ABCDE", strict=False))
        lines = "".join(f"{letter}. {option}\n" for option, letter in letters.items())
        prompt = f"{self.text}\n{lines}Answer with the option's letter from the given choices directly."
        return Wording(prompt, {option: [letter] for option, letter in letters.items()})


class Model:
    """One VLM, which encodes and answers nothing twice."""

    def __init__(self, source: str, cache_folder: Path) -> None:
        self.source, self.folder = source, cache_folder / source.split("/")[1]
        self.folder.mkdir(parents=True, exist_ok=True)

    @cached_property
    def vlm(self) -> VideoLM:
        vlm = VideoLM.from_pretrained(self.source, device="cpu", dtype=DTYPE)
        vlm.decide(None, [Choice("Ready?", ["now", "not yet"])])  # its one trial of the mask is not timed
        return vlm

    def remember(self, name: str, work: Callable[[], Any]) -> Any:
        if not (path := self.folder / f"{name}.json").exists():
            path.write_text(json.dumps(work()))
        return json.loads(path.read_text())

    def name(self, clip: Path, method: str) -> str:
        """Where no two frames agree, the default is frames apart."""
        same = method == "default" and not pools_any(clip, self.vlm.encoder.config)
        return f"{clip.parent.name}-{clip.stem}-{'apart' if same else method}"

    def encode(self, clip: Path, method: str) -> tuple[Embedding, float]:
        path = self.folder / f"{self.name(clip, method)}.safetensors"
        if not path.exists():
            embedding, seconds = timed(partial(self.vlm.encoder.encode, clip, replace(METHODS[method], **MIDDLE)))
            path.with_suffix(".seconds").write_text(str(seconds))
            embedding.save(path)
        return Embedding.load(path), float(path.with_suffix(".seconds").read_text())

    def choose(self, clip: Path, method: str, label: str, options: list[str]) -> dict[str, Any]:
        def work() -> dict[str, Any]:
            video, encoding = self.encode(clip, method)
            (chosen,), deciding = timed(partial(self.vlm.decide, video, [Choice(DOING, options)]))
            return {"right": chosen.answer == label, "seconds": encoding + deciding, "tokens": len(video.tokens)}

        return self.remember(f"choice-{self.name(clip, method)}", work)

    def caption_loss(self, clip: Path, method: str, captions: list[str]) -> float:
        def work() -> float:
            video, loss = self.encode(clip, method)[0], AnswerLoss(self.vlm)
            examples = [loss.tokenize([MediaPlaceholder.of(video)], DESCRIBE, caption) for caption in captions]
            total = loss(examples, video.tokens.repeat(len(examples), 1)).item()
            return total / sum(example.answer_tokens for example in examples)

        return self.remember(f"loss-{self.name(clip, method)}", work)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return work(), time.process_time() - start


@cache
def pools_any(clip: Path, config: Any) -> bool:
    sampling = replace(METHODS["default"], max_patches=16, **MIDDLE)
    return bool(pack([clip], config, sampling).grid_thw[:, 0].max() > 1)


def read_labels(folder: Path, column: str) -> dict[Path, list[str]]:
    texts = defaultdict(list)
    with (folder / "labels.csv").open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            texts[folder / row["path"]].append(row[column])
    return texts


def five_way(footage: Path) -> list[tuple[Path, str, list[str]]]:
    """Each clip, its label, and that label among four others in a seeded random order. The classes take turns."""
    labels, rng = {clip: own[0] for clip, own in read_labels(footage / "actions", "label").items()}, random.Random(0)
    classes = sorted(set(labels.values()))
    by_class = [[clip for clip in labels if labels[clip] == label] for label in classes]
    return [
        (clip, label, rng.sample([label, *rng.sample([each for each in classes if each != label], 4)], 5))
        for turn in zip(*by_class, strict=False)
        for clip, label in zip(turn, classes, strict=True)
    ]


def two_captions(footage: Path) -> list[tuple[Path, list[str]]]:
    return [(clip, captions[:2]) for clip, captions in read_labels(footage / "captions", "caption").items()]


def mean(values: list[float]) -> dict[str, float]:
    error = statistics.stdev(map(float, values)) / len(values) ** 0.5
    return {"mean": round(statistics.fmean(values), 3), "standard_error": round(error, 3), "clips": len(values)}


def choices(model: Model, arguments: argparse.Namespace) -> dict[str, Any]:
    """`YesNo` is asked of the true label and of one other, and also compared with its odds with no video."""

    def alternatives(clip: Path, label: str, options: list[str]) -> dict[str, Any]:
        absent = next(each for each in options if each != label)
        questions: list[Question] = [Lettered(DOING, options)]
        questions += [YesNo(f"Is the person {each}?") for each in (label, absent)]
        letter, *seeing = model.vlm.decide(model.encode(clip, "default")[0], questions)
        blind_letter, *blind, blind_choice = model.vlm.decide(None, [*questions, Choice(DOING, options)])
        yes, prior = ([each.probabilities["yes"] for each in side] for side in (seeing, blind))
        return {
            "letter": "ABCDE"[options.index(letter.answer)],
            "letters": letter.answer == label,
            "letters_no_video": blind_letter.answer == label,
            "own_text_no_video": blind_choice.answer == label,
            "yes_when_true": yes[0] > 0.5,
            "no_when_false": yes[1] <= 0.5,
            "yes_when_true_against_no_video": yes[0] > prior[0],
            "no_when_false_against_no_video": yes[1] <= prior[1],
        }

    rows = [
        {"own_text": model.choose(clip, "default", *rest)["right"]}
        | model.remember(f"alternatives-{clip.stem}", partial(alternatives, clip, *rest))
        for clip, *rest in five_way(arguments.footage)
    ]
    letters = Counter(row.pop("letter") for row in rows)
    right = {
        f"of_{len(part)}_{name}": {key: sum(row[key] for row in part) for key in part[0]}
        for name, part in (("for_choosing", rows[:CHOSEN_ON]), ("held_out", rows[CHOSEN_ON:]))
    }
    return {"right": right, "letters": letters}


def scores(model: Model, arguments: argparse.Namespace) -> dict[str, Any]:
    """A frame of each of six clips, at three brightnesses. Chance is a third."""
    words, bright = ["dark", "medium", "bright"], "How bright is it?"
    questions = {
        "words": (Score(bright, words), words),
        "letters": (Lettered(bright, words), words),
        "letters_reversed": (Lettered(bright, words[::-1]), words),
        "numbers": (Score("How bright is it, from 1 (dark) to 3 (bright)?", 3), [1, 2, 3]),
        "numbers_reversed": (Score("How dark is it, from 1 (bright) to 3 (dark)?", 3), [3, 2, 1]),
    }
    right, said = Counter(), defaultdict(Counter)
    for clip, _, _ in five_way(arguments.footage)[:6]:
        frame = Image.fromarray(next(read_frames(clip)).pixels)
        for level, factor in enumerate((0.15, 0.6, 1.6)):
            shown = ImageEnhance.Brightness(frame).enhance(factor)
            decisions = model.vlm.decide(shown, [question for question, _ in questions.values()], sampling=ON_A_CPU)
            for (name, (_, truth)), decision in zip(questions.items(), decisions, strict=True):
                right[name] += decision.answer == truth[level]
                said[name][str(decision.answer)] += 1
    return {"pictures": said["words"].total(), "right": right, "said": said}


def captions(model: Model, arguments: argparse.Namespace) -> dict[str, Any]:
    """The loss over that of frames apart. The default differs only where frames agree, so only those clips are run."""
    clips, config = two_captions(arguments.footage), model.vlm.encoder.config

    def over_apart(method: str, clip: Path, texts: list[str]) -> float:
        return model.caption_loss(clip, method, texts) - model.caption_loss(clip, "apart", texts)

    differences = [over_apart("default", clip, texts) for clip, texts in clips if pools_any(clip, config)]
    return {
        "default": mean(differences + [0.0] * (len(clips) - len(differences))),
        "default_where_it_pools": mean(differences) | {"worst": round(max(differences), 3)},
    }


def stock(model: Model, arguments: argparse.Namespace) -> dict[str, Any]:
    """Caption loss beside stock SmolVLM2, which sees the same frames at 1024 patches each."""
    theirs, losses = Stock(DTYPE), defaultdict(list)
    for clip, texts in two_captions(arguments.footage)[:BESIDE_STOCK]:
        work = partial(theirs.answer_loss, sampled_clip(clip, Sampling(**MIDDLE)), DESCRIBE, texts)
        losses["stock"].append(model.remember(f"stock-{clip.stem}", work))
        losses["default"].append(model.caption_loss(clip, "default", texts))
        losses["default_over_stock"].append(losses["default"][-1] - losses["stock"][-1])
    return {name: mean(values) for name, values in losses.items()}


def still(model: Model, arguments: argparse.Namespace) -> dict[str, Any]:
    """Groups over each whole file, and the tower's time on 2 seconds from its middle."""
    encoder, results = model.vlm.encoder, {}
    for clip in sorted((arguments.footage / "still").glob("*.mp4")):
        packed = pack([clip], encoder.config, replace(METHODS["default"], max_patches=16))
        frames, groups, middle = int(packed.grid_thw[:, 0].sum()), len(packed.grid_thw), packed.end_seconds[-1] // 2
        span = {"start_seconds": float(middle), "end_seconds": float(middle) + 2}
        seconds = {
            name: timed(partial(encoder.encode, clip, replace(METHODS[name], **span)))[1]
            for name in ("default", "apart")
        }
        results[clip.name] = {
            "frames": frames,
            "groups": groups,
            "tokens_over_apart": round(groups / frames, 3),
            "encoding_time_over_apart": round(seconds["default"] / seconds["apart"], 2),
        }
    return results


def cockatoo(model: Model, arguments: argparse.Namespace) -> dict[str, Any]:
    """Three questions on 8 frames. With a group for each frame, the default is exactly frames apart."""
    clip, vlm = arguments.cockatoo, model.vlm
    video = vlm.encoder.encode(clip, replace(METHODS["default"], num_frames=8))
    at_2_fps = pack([clip], vlm.encoder.config, replace(METHODS["default"], max_patches=16)).grid_thw[:, 0]
    groups = {"of_8_frames": len(video.tokens_per_group), f"of_{at_2_fps.sum()}_frames_at_2_fps": len(at_2_fps)}
    said = {
        "default": [vlm.ask(video, question, max_new_tokens=20) for question in BIRD_QUESTIONS],
        "stock": Stock(DTYPE).ask_each(sampled_clip(clip, Sampling(num_frames=8)), BIRD_QUESTIONS, 20),
    }
    bird = re.compile("bird|cockatoo|parrot|macaw|cockatiel|chicken|duck|goose|swan|pigeon|dove|owl", re.IGNORECASE)
    birds = {name: sum(bool(bird.search(text)) for text in texts) for name, texts in said.items()}
    return {"birds": birds, "groups": groups, "said": said}


def models(small: Model, arguments: argparse.Namespace) -> dict[str, Any]:
    """The held-out clips of actions/. A time covers decoding, encoding and one five-way `Choice`."""
    results = {}
    for name, model in (("256M", small), ("500M", Model(SMOLVLM2_500M, arguments.cache))):
        chosen = [model.choose(clip, "default", *rest) for clip, *rest in five_way(arguments.footage)[CHOSEN_ON:]]
        results[name] = {
            "right": sum(each["right"] for each in chosen),
            "right_by_clip": "".join(str(int(each["right"])) for each in chosen),
            "cpu_seconds": spread([each["seconds"] for each in chosen]),
        }
    return results


if __name__ == "__main__":
    parts = {part.__name__: part for part in (choices, scores, captions, stock, still, cockatoo, models)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("footage", type=Path)
    parser.add_argument("--cockatoo", type=Path, help="From imageio's sample files. Without it, that part is skipped.")
    parser.add_argument("--cache", type=Path, help="Keeps embeddings and answers. Empty it after changing the code.")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        arguments.cache = arguments.cache or Path(scratch)
        small = Model(SMOLVLM2, arguments.cache)
        for name in arguments.parts:
            if name != "cockatoo" or arguments.cockatoo:
                publish(f"answers-{name}", {"dtype": DTYPE, **parts[name](small, arguments)})
