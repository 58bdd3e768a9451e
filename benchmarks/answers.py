"""How well `ask` and `decide` answer about a long video. About 30 minutes on two cores.

Beside them are no video, the right clip alone, and transformers' SmolVLM2 on 64 evenly spread frames. The long video is
the clips of FOOTAGE/captions joined; for `presence`, it is clips of actions/ among still/. Questions are about the odd
clips, which leaves the even ones for tuning.

Usage: python benchmarks/answers.py FOOTAGE [open_questions] [moments] [presence]
"""

import copy
import csv
import random
import re
import sys
import tempfile
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from transformers.video_utils import VideoMetadata

from material import write_video
from measuring import SMOLVLM2, publish, seconds_of, spread
from moonvit3d import Sampling, read_frames
from moonvit3d.evaluation import read_labels
from moonvit3d.vlm import Choice, VideoLM, YesNo

OPEN_QUESTIONS, MOMENTS, CLIP_SECONDS, ANSWER_TOKENS = 30, 24, 4, 16


@cache
def vlm() -> VideoLM:
    return VideoLM.from_pretrained(SMOLVLM2, device="cpu", quantize="auto")


def join(clips: Sequence[tuple[Path, float]], path: Path) -> Path:
    """Four seconds of each clip from its given time, at 2 fps. A shorter one holds its last frame."""
    frames = []
    for clip, start in clips:
        part = read_frames(clip, Sampling(fps=2, start_seconds=start, end_seconds=start + CLIP_SECONDS))
        pictures = [np.asarray(ImageOps.pad(Image.fromarray(each.pixels), (448, 256))) for each in part]
        frames += pictures + pictures[-1:] * (2 * CLIP_SECONDS - len(pictures))
    return write_video(path, frames, fps=2, options={"crf": "18", "preset": "veryfast"})


class Peer:
    """transformers' SmolVLM2 on 64 frames. The frames' key-value cache is kept, which only saves time."""

    def __init__(self, video: Path) -> None:
        self.processor = transformers.AutoProcessor.from_pretrained(SMOLVLM2)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32)
        frames = list(read_frames(video, Sampling(num_frames=64)))
        indices = [round(2 * each.seconds) for each in frames]
        metadata = VideoMetadata(indices[-1] + 1, fps=2, duration=frames[-1].seconds, frames_indices=indices)
        messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "QUESTION"}]}]
        before, self.after = self.processor.apply_chat_template(messages, add_generation_prompt=True).split("QUESTION")
        inputs = self.processor(
            text=before, videos=[[np.stack([each.pixels for each in frames])]], return_tensors="pt",
            do_sample_frames=False, video_metadata=[metadata],
        )  # fmt: skip
        self.ids, self.cache = inputs["input_ids"], transformers.DynamicCache()
        self.seconds = seconds_of(partial(self.model, **inputs, cache=self.cache, use_cache=True, logits_to_keep=1))

    def _tokens(self, text: str) -> torch.Tensor:
        return self.processor.tokenizer(text, return_tensors="pt", add_special_tokens=False)["input_ids"]

    def ask(self, question: str) -> str:
        ids = torch.cat([self.ids, self._tokens(question + self.after)], dim=1)
        options = {"max_new_tokens": ANSWER_TOKENS, "do_sample": False, "use_cache": True}
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), cache=copy.deepcopy(self.cache), **options
        )
        return self.processor.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    def probabilities(self, question: str, answers: Sequence[str]) -> torch.Tensor:
        """Of answers that are one token each."""
        logits = self.model(self._tokens(question + self.after), cache=copy.deepcopy(self.cache)).logits[0, -1]
        return logits[[int(self._tokens(f" {each}")[0, 0]) for each in answers]].softmax(0)


@cache
def captions(folder: Path, scratch: Path) -> tuple[list[Path], Path, Peer]:
    clips = sorted((folder / "captions").glob("*.mp4"))
    video = join([(each, 0) for each in clips], scratch / "captions.mp4")
    return clips, video, Peer(video)


def open_questions(folder: Path, scratch: Path) -> dict[str, Any]:
    """One "what" question a clip. An answer is right if it holds the data set's word."""
    clips, video, peer = captions(folder, scratch)
    rows = list(csv.DictReader((folder / "captions/questions.csv").read_text().splitlines()))
    random.Random(0).shuffle(rows)
    odd = {each.name for each in clips[1::2]}
    rows = list(
        {row["path"]: row for row in rows if row["path"] in odd and row["question"].startswith("what")}.values()
    )

    ask, right, seconds = partial(vlm().ask, max_new_tokens=ANSWER_TOKENS), {}, []
    for row in rows[:OPEN_QUESTIONS]:
        question, answers = f"{row['question'].capitalize()}?", {}
        seconds.append(seconds_of(lambda: answers.update(default=ask(video, question))))  # noqa: B023
        answers["right clip"] = ask(folder / "captions" / row["path"], question, sampling=Sampling(num_frames=4))
        answers |= {"no video": ask(None, question), "64 frames": peer.ask(question)}
        for name, answer in answers.items():
            right[name] = right.get(name, 0) + bool(re.search(rf"\b{re.escape(row['answer'])}", answer.lower()))

    turns = [{"role": "user", "content": [{"type": "video", "video": video}, {"type": "text", "text": question}]}]
    turns += [{"role": "assistant", "content": ask(video, question)}, {"role": "user", "content": "What colour is it?"}]
    follow_up = seconds_of(partial(vlm().chat, turns, max_new_tokens=ANSWER_TOKENS))
    times = {
        "first": seconds[0],
        "another question": spread(seconds[1:]),
        "follow-up": follow_up,
        "64 frames": peer.seconds,
    }
    return {"questions": len(seconds), "right": right, "seconds": times}


def moments(folder: Path, scratch: Path) -> dict[str, Any]:
    """Which of five captions fits a given time. The peer picks a letter, as it was trained to."""
    clips, video, peer = captions(folder, scratch)
    texts = {each.path.name: each.text for each in reversed(read_labels(folder / "captions/labels.csv").examples)}
    rng, right = random.Random(0), dict.fromkeys(("default", "no video", "64 frames"), 0)
    for place in rng.sample(range(1, len(clips), 2), MOMENTS):
        truth = texts[clips[place].name]
        options = [truth, *rng.sample(sorted(set(texts.values()) - {truth}), 4)]
        rng.shuffle(options)
        question = "What happens at {}:{:02}?".format(*divmod(CLIP_SECONDS * place + 1, 60))
        for name, media in (("default", video), ("no video", None)):
            right[name] += vlm().decide(media, [Choice(question, options)])[0].answer == truth
        listed = "".join(f"{letter}. {option}\n" for letter, option in zip("ABCDE", options, strict=True))
        chosen = peer.probabilities(f"{question}\n{listed}Answer with the letter.", "ABCDE").argmax()
        right["64 frames"] += options[chosen] == truth
    return {"questions": MOMENTS, "right": right}


def presence(folder: Path, scratch: Path) -> dict[str, Any]:
    """One clip of half of the classes, between stretches of the still videos."""
    by_class = {each.text: each.path for each in read_labels(folder / "actions/labels.csv").examples[1::2]}
    stills, present, clips = sorted((folder / "still").glob("*.mp4")), list(by_class)[::2], []
    for number, name in enumerate(present):
        clips += [*((each, 2.0 * number) for each in stills), (by_class[name], 0.0)]
    video, questions = join(clips, scratch / "actions.mp4"), [f"Is someone {name}?" for name in by_class]
    truths, peer = [name in present for name in by_class], Peer(video)
    scores = {
        name: [each.probabilities["yes"] for each in vlm().decide(media, [YesNo(each) for each in questions])]
        for name, media in (("default", video), ("no video", None))
    }
    scores["64 frames"] = [
        peer.probabilities(f"{each}\nAnswer yes or no.", ["Yes", "No"])[0].item() for each in questions
    ]

    def auc(values: list[float]) -> float:
        present, absent = torch.tensor(values)[torch.tensor(truths)], torch.tensor(values)[~torch.tensor(truths)]
        return ((present[:, None] - absent).sign().mean().item() + 1) / 2

    return {"questions": len(truths), "auc": {name: auc(values) for name, values in scores.items()}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        for part in (open_questions, moments, presence):
            if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
                publish(f"answers-{part.__name__}", part(Path(sys.argv[1]), Path(temporary)))
