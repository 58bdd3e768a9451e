"""Joins a tower to a language model, and teaches the pair what no single frame shows: which way a square moves.

The motion is synthetic. Each clip has a twin with the same frames in the opposite order, so only their order gives the
answer. The same training runs twice: with joint attention, which is the default, and with per-frame attention.
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from moonvit3d import Clip, Encoder, Sampling, read_frames
from moonvit3d.vlm import VideoLM

TOWER, LANGUAGE_MODEL = "google/siglip2-base-patch16-224", "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_CLIPS = 100
SIDE, SQUARE = 64, 16  # in pixels
PHOTOS = [each.pixels for each in read_frames(Path(__file__).with_name("sample.mp4"), Sampling(fps=1))]


def make_conversations(count: int, seed: int) -> list[list[dict]]:
    """Clips of 4 frames, in pairs of twins. Each pair has its own piece of a photo, colour, height and speed."""
    rng, conversations = np.random.default_rng(seed), []
    for _ in range(count // 2):
        photo, (y, x) = PHOTOS[rng.integers(len(PHOTOS))], rng.integers(0, (100, 380))
        frames = np.stack([Image.fromarray(photo[y : y + 256, x : x + 256]).resize((SIDE, SIDE))] * 4)
        speed, colour, top = (
            rng.integers(10, 17),
            rng.permutation([255, 0, rng.integers(256)]),
            rng.integers(SIDE - SQUARE),
        )
        start = rng.integers(SIDE - SQUARE - 3 * speed + 1)
        for step, frame in enumerate(frames):
            frame[top : top + SQUARE, start + step * speed :][:, :SQUARE] = colour
        for clip, answer in ((frames, "Right"), (frames[::-1], "Left")):
            question = [{"type": "video", "video": Clip(clip, fps=2)}, {"type": "text", "text": "Which way?"}]
            turns = {"system": "Answer briefly.", "user": question, "assistant": answer}
            conversations.append([{"role": role, "content": content} for role, content in turns.items()])
    return conversations


def train(vlm: VideoLM, steps: int = 130, batch_size: int = 4, learning_rate: float = 2e-4) -> None:
    vlm.sampling = Sampling(max_patches=16)
    rows = [{"messages": each} for each in make_conversations(steps * batch_size, seed=0)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=batch_size,
            learning_rate=learning_rate,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",  # twins share a batch
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
        )
        Trainer(vlm.model, arguments, vlm.processor.collate, rows).train()
    vlm.model.eval()


def held_out_accuracy(vlm: VideoLM) -> float:
    conversations = make_conversations(HELD_OUT_CLIPS, seed=1)
    return np.mean([vlm.chat(each[:-1], max_new_tokens=6) == each[-1]["content"] for each in conversations])


if __name__ == "__main__":
    encoder = Encoder.from_pretrained(TOWER)
    language_model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=encoder.model.dtype)
    language_model, tokenizer = language_model.to(encoder.model.device), AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    for name, frames_apart in (("Joint", False), ("Per-frame", True)):
        set_seed(0)
        vlm = VideoLM.attach(encoder, language_model, tokenizer, frames_apart=frames_apart)
        vlm.model.requires_grad_(False)
        vlm.model.vision.projector.requires_grad_(True)
        vlm.model.vision.tower.positions.requires_grad_(True)  # the tables for space and time
        train(vlm)
        print(f"{name} attention: {held_out_accuracy(vlm):.0%} of {HELD_OUT_CLIPS} held-out clips are right.")
