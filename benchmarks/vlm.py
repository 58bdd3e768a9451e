"""`ask` beside stock SmolVLM2 on the same frames, in time and in answers, and what `decide` saves and gets right.

The questions and their answers are model-labelled, and were fixed before the first run. On two cores, speed takes
about 3 minutes and the rest 6.

Usage: python benchmarks/vlm.py [speed] [stock] [decide] [--rounds 2] [--cpu-time]
"""

import argparse
import random
import re
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from material import THINGS, footage, photo
from measuring import SMOLVLM2, interleave, publish, ratio, spread
from moonvit3d import Clip, Sampling, pack
from moonvit3d.vlm import Choice, VideoLM, YesNo
from stock_smolvlm import Stock, sampled_clip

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


def load(name: str) -> Any:
    return sampled_clip(footage(name), Sampling(num_frames=FRAMES)) if name.endswith(".mp4") else photo(name)


def speed(vlm: VideoLM, timing: dict[str, Any]) -> dict[str, Any]:
    """Stock has 1024 patches a frame. The speed-ups at 448 come from the lower resolution, so both are measured."""
    theirs, clip, question = Stock("float32"), load("bigbuckbunny.mp4"), "What animal is in the video?"
    square = Clip(np.ascontiguousarray(clip.frames[:, :, 280:1000]), clip.fps)  # stock makes every frame square
    samplings = {
        f"{name}_{patches}": Sampling(max_patches=patches, frames_per_group=frames)
        for name, frames in (("default", None), ("pooled", 4))
        for patches in (448, 1024)
    }
    contenders = {"stock": partial(theirs.ask, square, question, 1)}
    tokens = {"stock": int((theirs.inputs(square, question)["input_ids"] == theirs.model.config.image_token_id).sum())}
    for name, sampling in samplings.items():
        contenders[name] = partial(vlm.ask, square, question, sampling=sampling, max_new_tokens=1)
        as_run = replace(sampling, split_at_motion=sampling.frames_per_group is None)
        tokens[name] = int(pack([square], vlm.encoder.config, as_run).tokens_per_group.sum())

    for ask in (theirs.ask, vlm.ask):  # warm up
        ask(square.frames[0], question, max_new_tokens=1)
    seconds = interleave(contenders, **timing)
    return {
        "visual_tokens": tokens,
        "seconds_to_first_token": {name: spread(values) for name, values in seconds.items()},
        "speedup": {name: ratio(seconds["stock"], seconds[name]) for name in samplings},
    }


def stock(vlm: VideoLM, _timing: dict[str, Any]) -> dict[str, Any]:
    theirs, answers = Stock("float32"), []
    for name, questions in OPEN_QUESTIONS.items():
        media = load(name)
        embeddings = {
            side: vlm.encoder.encode(
                media, Sampling(max_patches=patches, split_at_motion=True) if isinstance(media, Clip) else None
            )
            for side, patches in (("default", 448), ("equal_resolution", 1024))
        } | {"no_video": None}
        stock_answers = theirs.ask_each(media, [question for question, _ in questions], MAX_NEW_TOKENS)
        for (question, pattern), stock_answer in zip(questions, stock_answers, strict=True):
            said = {side: vlm.ask(seen, question, max_new_tokens=MAX_NEW_TOKENS) for side, seen in embeddings.items()}
            said["stock"] = stock_answer
            right = {side: bool(re.search(pattern, text, re.IGNORECASE)) for side, text in said.items()}
            answers.append({"input": name, "question": question, "said": said, "right": right})
    return {
        "right": {side: f"{sum(a['right'][side] for a in answers)} of {len(answers)}" for side in answers[0]["right"]},
        "answers": answers,
    }


def decide(vlm: VideoLM, timing: dict[str, Any]) -> dict[str, Any]:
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
    seconds = interleave(contenders, **timing)
    cost = {"visual_tokens": len(embedding.tokens), "decide_over_eight_asks": ratio(seconds["decide"], seconds["ask"])}
    return {"right": right, "out_of": {"choice": len(THINGS), "yes_no": 2 * len(THINGS)}, **cost}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, stock, decide)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help="By default all.")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="On a busy machine: one thread, and its CPU time.")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"The parts are {', '.join(parts)}, not {', '.join(unknown)}.")
    if arguments.cpu_time:
        torch.set_num_threads(1)

    clock = time.process_time if arguments.cpu_time else time.perf_counter
    smolvlm = VideoLM.from_pretrained(SMOLVLM2, device="cpu")
    for name in arguments.parts:
        results = parts[name](smolvlm, {"rounds": arguments.rounds, "clock": clock})
        publish(f"vlm-{name}", {"clock": clock.__name__, "rounds": arguments.rounds, **results})
