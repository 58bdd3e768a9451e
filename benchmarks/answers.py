"""How well `ask` and `decide` answer about a long video, with the tower in float32 and in int8.

The long video is the clips of FOOTAGE/captions joined; for `presence`, it is clips of actions/ among still/. Questions
are about the odd clips, which leaves the even ones for tuning. The baselines are no video, the right clip alone, and
transformers' SmolVLM2 on 64 evenly spread frames. `waits` times the commands' default precision, beside that peer.

Usage: python benchmarks/answers.py FOOTAGE [int8] [float32] [baselines] [waits]    (each takes 5 to 10 minutes)
"""

import copy
import csv
import random
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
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
def captions(folder: Path, scratch: Path) -> tuple[list[Path], Path]:
    clips = sorted((folder / "captions").glob("*.mp4"))
    return clips, join([(each, 0) for each in clips], scratch / "captions.mp4")


def open_questions(folder: Path, clips: list[Path]) -> list[tuple[str, str, Path]]:
    """One "what" question a clip: its text, the data set's word, and the clip."""
    rows = list(csv.DictReader((folder / "captions/questions.csv").read_text().splitlines()))
    random.Random(0).shuffle(rows)
    odd = {each.name: each for each in clips[1::2]}
    chosen = {row["path"]: row for row in rows if row["path"] in odd and row["question"].startswith("what")}
    return [(f"{row['question'].capitalize()}?", row["answer"], odd[name]) for name, row in chosen.items()][
        :OPEN_QUESTIONS
    ]


def moments(folder: Path, clips: list[Path]) -> Iterator[tuple[str, list[str], str]]:
    """Which of five captions fits a given time: the question, the options and the truth."""
    texts = {each.path.name: each.text for each in reversed(read_labels(folder / "captions/labels.csv").examples)}
    rng = random.Random(0)
    for place in rng.sample(range(1, len(clips), 2), MOMENTS):
        truth = texts[clips[place].name]
        options = [truth, *rng.sample(sorted(set(texts.values()) - {truth}), 4)]
        rng.shuffle(options)
        yield "What happens at {}:{:02}?".format(*divmod(CLIP_SECONDS * place + 1, 60)), options, truth


@cache
def presence(folder: Path, scratch: Path) -> tuple[Path, list[str], torch.Tensor]:
    """One clip of half of the classes, between stretches of the still videos: the video, questions and truths."""
    by_class = {each.text: each.path for each in read_labels(folder / "actions/labels.csv").examples[1::2]}
    stills, present, clips = sorted((folder / "still").glob("*.mp4")), list(by_class)[::2], []
    for number, name in enumerate(present):
        clips += [*((each, 2.0 * number) for each in stills), (by_class[name], 0.0)]
    truths = torch.tensor([name in present for name in by_class])
    return join(clips, scratch / "actions.mp4"), [f"Is someone {name}?" for name in by_class], truths


def holds(word: str, answer: str) -> bool:
    return bool(re.search(rf"\b{re.escape(word)}", answer.lower()))


def auc(values: list[float], truths: torch.Tensor) -> float:
    present, absent = torch.tensor(values)[truths], torch.tensor(values)[~truths]
    return ((present[:, None] - absent).sign().mean().item() + 1) / 2


def score(vlm: VideoLM, folder: Path, scratch: Path, *, with_video: bool = True) -> dict[str, Any]:
    """The answers themselves are kept, so that two precisions can be compared question by question."""
    (clips, video), (actions, questions, truths) = captions(folder, scratch), presence(folder, scratch)
    video, actions = (video, actions) if with_video else (None, None)
    asked, timed = open_questions(folder, clips), list(moments(folder, clips))
    answers = [vlm.ask(video, question, max_new_tokens=ANSWER_TOKENS) for question, _, _ in asked]
    right = [holds(word, answer) for (_, word, _), answer in zip(asked, answers, strict=True)]
    print("open questions right:", sum(right), flush=True)
    chosen = [vlm.decide(video, [Choice(question, options)])[0].answer for question, options, _ in timed]
    yes = [each.probabilities["yes"] for each in vlm.decide(actions, [YesNo(each) for each in questions])]
    return {
        "open questions right": sum(right),
        "moments right": sum(answer == truth for answer, (_, _, truth) in zip(chosen, timed, strict=True)),
        "presence auc": auc(yes, truths),
        "answers": answers,
        "choices": [options.index(answer) for answer, (_, options, _) in zip(chosen, timed, strict=True)],
        "yes": yes,
    }


def baselines(vlm: VideoLM, folder: Path, scratch: Path) -> dict[str, Any]:
    """The peer picks a letter, as it was trained to."""
    (clips, video), (actions, questions, truths) = captions(folder, scratch), presence(folder, scratch)
    asked, peer, choices_right = open_questions(folder, clips), Peer(video), 0
    for question, options, truth in moments(folder, clips):
        listed = "".join(f"{letter}. {option}\n" for letter, option in zip("ABCDE", options, strict=True))
        chosen = peer.probabilities(f"{question}\n{listed}Answer with the letter.", "ABCDE").argmax()
        choices_right += options[chosen] == truth
    frames = {"open questions right": sum(holds(word, peer.ask(question)) for question, word, _ in asked)}
    frames["moments right"] = choices_right
    peer = Peer(actions)
    yes = [peer.probabilities(f"{each}\nAnswer yes or no.", ["Yes", "No"])[0].item() for each in questions]

    ask = partial(vlm.ask, sampling=Sampling(num_frames=4), max_new_tokens=ANSWER_TOKENS)
    return {
        "64 frames": frames | {"presence auc": auc(yes, truths)},
        "right clip": {"open questions right": sum(holds(word, ask(clip, question)) for question, word, clip in asked)},
        "no video": dict(list(score(vlm, folder, scratch, with_video=False).items())[:3]),
    }


def waits(vlm: VideoLM, folder: Path, scratch: Path) -> dict[str, Any]:
    clips, video = captions(folder, scratch)
    questions = [question for question, _, _ in open_questions(folder, clips)[:6]]
    first, *others = [seconds_of(partial(vlm.ask, video, each, max_new_tokens=ANSWER_TOKENS)) for each in questions]
    turns = [{"role": "user", "content": [{"type": "video", "video": video}, {"type": "text", "text": questions[-1]}]}]
    turns += [{"role": "assistant", "content": "A man."}, {"role": "user", "content": "What colour is it?"}]
    follow_up = seconds_of(partial(vlm.chat, turns, max_new_tokens=ANSWER_TOKENS))
    ours = {"first": first, "another question": spread(others), "follow-up": follow_up}
    return ours | {"64 frames": Peer(video).seconds}


if __name__ == "__main__":
    parts = {
        "int8": (score, "int8"),
        "float32": (score, None),
        "baselines": (baselines, None),
        "waits": (waits, "auto"),
    }
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        for name in sys.argv[2:] or parts:
            part, quantize = parts[name]
            vlm = VideoLM.from_pretrained(SMOLVLM2, device="cpu", quantize=quantize)
            publish(f"answers-{name}", part(vlm, Path(sys.argv[1]), Path(temporary)), per_cpu=name == "int8")
