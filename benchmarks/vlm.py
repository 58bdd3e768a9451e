"""SmolVLM2 through 4-frame groups beside stock SmolVLM2 on the same frames, and what `decide` saves and gets right.

The questions and their answers are model-labelled, and were fixed before the first run. About 8 minutes on two cores.

Usage: python benchmarks/vlm.py [stock] [decide]
"""

import random
import re
import sys
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers.video_utils import VideoMetadata

from material import THINGS, footage, photo
from measuring import SMOLVLM2, interleave, publish, ratio, spread
from moonvit3d import Clip, Sampling, plan, read_frames
from moonvit3d.vlm import Choice, VideoLM, YesNo

# For each input, questions with a pattern that a right answer contains.
OPEN_QUESTIONS = {
    "bigbuckbunny.mp4": [
        ("What animal is in the video?", "rabbit|bunny"),
        ("Is this indoors or outdoors?", "outdoor|outside"),
        ("What covers the ground?", "grass"),
    ],
    "carphone_pristine.mp4": [
        ("Where is the man?", r"\bcar\b|vehicle"),
        ("What colour is his bow tie?", r"\bred\b"),
        ("How many people are in the video?", r"\bone\b|\b1\b"),
    ],
    "bikes.mp4": [
        ("Which two-wheeled vehicle appears in the video?", "bicycle|bike"),
        ("Is this a city or a forest?", r"^(?!.*forest).*(city|urban)"),
    ],
    "chelsea.png": [("What animal is this?", r"\bcat\b")],
    "coffee.png": [("What drink is this?", "coffee|espresso")],
    "rocket.jpg": [("What stands between the towers?", "rocket")],
    "astronaut.png": [("What is this person's job?", "astronaut")],
}
FRAMES, MAX_NEW_TOKENS = 8, 24


class Stock:
    def __init__(self) -> None:
        self.processor = transformers.AutoProcessor.from_pretrained(SMOLVLM2)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32)

    def inputs(self, media: Any, question: str) -> Any:
        kind = "video" if isinstance(media, Clip) else "image"
        messages = [{"role": "user", "content": [{"type": kind}, {"type": "text", "text": question}]}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        if kind == "image":
            one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
            return self.processor(text=text, images=[[media]], return_tensors="pt", **one_tile)
        count = len(media.frames)
        metadata = VideoMetadata(count, fps=media.fps, duration=count / media.fps, frames_indices=list(range(count)))
        as_given = {"do_sample_frames": False, "video_metadata": [metadata]}
        return self.processor(text=text, videos=[[media.frames]], return_tensors="pt", **as_given)

    def ask(self, media: Any, question: str, max_new_tokens: int) -> str:
        inputs = self.inputs(media, question)
        output = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, use_cache=True)
        return self.processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def load(name: str) -> Any:
    if not name.endswith(".mp4"):
        return photo(name)
    frames = list(read_frames(footage(name), Sampling(num_frames=FRAMES)))
    return Clip(np.stack([frame.pixels for frame in frames]), fps=(FRAMES - 1) / frames[-1].seconds)


def stock(vlm: VideoLM) -> dict[str, Any]:
    theirs, answers = Stock(), []
    for name, questions in OPEN_QUESTIONS.items():
        media = load(name)
        embedding = vlm.encoder.encode(media, Sampling(max_patches=448 if isinstance(media, Clip) else None))
        for question, pattern in questions:
            said = {
                "moonvit3d": vlm.ask(embedding, question, max_new_tokens=MAX_NEW_TOKENS),
                "stock": theirs.ask(media, question, MAX_NEW_TOKENS),
                "no_video": vlm.ask(None, question, max_new_tokens=MAX_NEW_TOKENS),
            }
            right = {side: bool(re.search(pattern, text, re.IGNORECASE)) for side, text in said.items()}
            answers.append({"input": name, "question": question, "said": said, "right": right})

    clip, question, equal = load("bigbuckbunny.mp4"), "What animal is in the video?", Sampling(max_patches=1024)
    square = Clip(np.ascontiguousarray(clip.frames[:, :, 280:1000]), clip.fps)  # stock makes every frame square
    contenders = {
        "stock": partial(theirs.ask, square, question, 1),
        "equal_resolution": partial(vlm.ask, square, question, sampling=equal, max_new_tokens=1),
        "default_resolution": partial(vlm.ask, square, question, max_new_tokens=1),
    }
    seconds = interleave(contenders, 2)
    return {
        "visual_tokens": {
            "stock": int((theirs.inputs(square, question)["input_ids"] == theirs.model.config.image_token_id).sum()),
            "equal_resolution": plan(square, vlm.encoder.config, equal).tokens,
            "default_resolution": plan(square, vlm.encoder.config, Sampling(max_patches=448)).tokens,
        },
        "seconds_to_first_token": {name: spread(values) for name, values in seconds.items()},
        "speedup": {name: ratio(seconds["stock"], values) for name, values in seconds.items() if name != "stock"},
        "right": {side: f"{sum(a['right'][side] for a in answers)} of {len(answers)}" for side in answers[0]["right"]},
        "answers": answers,
    }


def decide(vlm: VideoLM) -> dict[str, Any]:
    rng, right = random.Random(0), {side: {"choice": 0, "yes_no": 0} for side in ("with_media", "no_video")}
    for thing, name in THINGS.items():
        others = rng.sample([other for other in THINGS if other != thing], 3)
        questions = [
            Choice("What does the picture show?", rng.sample([thing, *others], 4)),
            *(YesNo(f"Does the picture show {each}?") for each in (thing, others[0])),
        ]
        for side, media in (("with_media", photo(name)), ("no_video", None)):
            choice, present, absent = (decision.answer for decision in vlm.decide(media, questions))
            right[side]["choice"] += choice == thing
            right[side]["yes_no"] += (present == "yes") + (absent == "no")

    square = Clip(np.ascontiguousarray(load("bikes.mp4").frames[:, :, :272]), fps=1)
    embedding = vlm.encoder.encode(square, Sampling(frames_per_group=1))  # 8 x 64 tokens
    texts = [f"Does the video show {thing}?" for thing in THINGS]
    contenders = {
        "decide": partial(vlm.decide, embedding, [YesNo(text) for text in texts]),
        "ask": lambda: [vlm.ask(embedding, text, max_new_tokens=1) for text in texts],
    }
    seconds = interleave(contenders, 3)
    cost = {"visual_tokens": len(embedding.tokens), "decide_over_eight_asks": ratio(seconds["decide"], seconds["ask"])}
    return {"right": right, "out_of": {"choice": len(THINGS), "yes_no": 2 * len(THINGS)}, **cost}


if __name__ == "__main__":
    pair = VideoLM.from_pretrained(SMOLVLM2, device="cpu")
    for part in (stock, decide):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            publish(f"vlm-{part.__name__}", part(pair))
