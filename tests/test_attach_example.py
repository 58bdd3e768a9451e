"""examples/attach.py on tiny models: plain `Trainer` teaches a VLM the order of frames, if it attends jointly."""

import importlib

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from helpers import ROOT, small_config, tiny_language_model
from moonvit3d import Encoder, MoonViT3D
from moonvit3d.vlm import VideoLM


@pytest.fixture
def example(monkeypatch):
    """On a plain background, which a tower with random weights can see past."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    module = importlib.import_module("attach")
    monkeypatch.setattr(module, "PHOTOS", [np.full_like(module.PHOTOS[0], 128)])
    return module


def tiny_pair(frames_apart):
    words = Tokenizer(models.WordLevel({"?": 0, "Left": 1, "Right": 2, "<end>": 3, "<image>": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", additional_special_tokens=["<image>"]
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "patch_size": 16, "position_table_size": (4, 4)}
    vision = MoonViT3D(small_config(**sizes, time_embedding="learned", rope_theta=None))
    torch.nn.init.normal_(vision.tower.positions.space)  # about as large as a released tower's
    for weight in vision.tower.blocks.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.15)
    language_model, _ = tiny_language_model(
        vocab_size=8, hidden_size=64, num_attention_heads=8, num_key_value_heads=8, num_hidden_layers=1,
        initializer_range=0.1, eos_token_id=tokenizer.eos_token_id, bos_token_id=None,
    )  # fmt: skip
    return VideoLM.attach(Encoder(vision), language_model, tokenizer, merge=4, frames_apart=frames_apart)


def test_joint_attention_learns_which_way_a_square_moves(example):
    vlm = tiny_pair(frames_apart=False)
    example.train(vlm, steps=250, batch_size=8, learning_rate=3e-4)
    assert example.held_out_accuracy(vlm) >= 0.9


def test_per_frame_attention_gives_twins_the_same_answer(example):
    vlm = tiny_pair(frames_apart=True)
    example.train(vlm, steps=60, batch_size=8, learning_rate=3e-3)
    assert example.held_out_accuracy(vlm) == pytest.approx(0.5, abs=0.02)
