"""At its default learning rates, `moonvit3d train --train tower` teaches a 2D tower the order of frames."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import motion
from helpers import run_cli, small_config, tiny_language_model
from material import write_video
from moonvit3d import Clip, Encoder, MoonViT3D
from moonvit3d.vlm import VideoLM

ANSWERS = ("Left", "Right")


def save_tiny_vlm(folder):
    """Its tokens are a mean over time, so only the time table can tell a clip from its reverse."""
    words = Tokenizer(models.WordLevel({"?": 0, "Left": 1, "Right": 2, "<end>": 3, "<image>": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", additional_special_tokens=["<image>"]
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "patch_size": motion.PATCH, "position_table_size": (2, 2)}
    vision = MoonViT3D(small_config(**sizes, time_embedding="learned", rope_theta=None, frames_apart=True))
    torch.nn.init.normal_(vision.tower.positions.space, std=0.64)  # as in SigLIP 2
    for weight in vision.tower.blocks.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.15)
    language = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 1}
    language_model, _ = tiny_language_model(**language, vocab_size=8, eos_token_id=3, bos_token_id=None)
    VideoLM.attach(Encoder(vision), language_model, tokenizer, frames_apart=True).save_pretrained(folder)


def held_out_accuracy(vlm):
    clips, labels = motion.make_clips(30, side=16, seed=2)
    answers = [vlm.ask(Clip(clip, fps=2), "?", max_new_tokens=1) for clip in clips]
    return np.mean([answer == ANSWERS[label] for answer, label in zip(answers, labels, strict=True)])


def test_the_time_table_learns_which_way_a_square_moves(tmp_path, capsys):
    torch.manual_seed(0)
    save_tiny_vlm(tmp_path / "vlm")
    with (tmp_path / "data.jsonl").open("w") as file:
        for number, (clip, label) in enumerate(zip(*motion.make_clips(50, side=16, seed=1), strict=True)):
            write_video(tmp_path / f"{number}.mkv", clip, fps=2, codec="ffv1", pixel_format="bgr0")
            print(json.dumps({"question": "?", "answer": ANSWERS[label], "media": f"{number}.mkv"}), file=file)

    options = "--model", tmp_path / "vlm", "--train", "tower", "--steps", 200, "--batch-size", 8, "--workers", 0
    status, _, err = run_cli(capsys, "train", tmp_path / "data.jsonl", "-o", tmp_path / "run", *options)
    assert status == 0, err
    vlm = VideoLM.from_pretrained(tmp_path / "run", device="cpu")
    assert held_out_accuracy(vlm) >= 0.75  # without the table, a clip and its reverse give 0.5
