"""The preprocessing that a checkpoint asks for, wherever transformers or Moonshot put it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from helpers import CHECKPOINTS, copy_checkpoint, edit_json, noise, relative_error, tiny_siglip
from moonvit3d import CheckpointError, Clip, Encoder, Sampling, plan
from moonvit3d.architectures import K3, K25

K3_FINGERPRINT = "879bd1a056516835b90e4fec6fb07e5e53cb960d04c50321320df7b355f784ee"  # as release 0.1.0 gave it


def full_hd(seconds):
    return Clip(np.broadcast_to(np.uint8(0), (8 * seconds, 1080, 1920, 3)), fps=8)


def k3_with(tmp_path, **limits):
    folder = copy_checkpoint(tmp_path, "kimi-k3-tiny")
    edit_json(folder / "preprocessor_config.json", lambda values: values["media_proc_cfg"].update(limits))
    return Encoder.from_pretrained(folder, device="cpu")


def test_the_frames_of_a_video_share_k3s_limit():
    assert (plan(full_hd(60), K3).max_patches, plan(full_hd(60), K3).tokens) == (1365, 42_000)
    assert plan(full_hd(60), replace(K3, max_video_patches=None)).tokens == 322_920
    assert plan(full_hd(60), K3, Sampling(end_seconds=10)).max_patches == 8192
    assert plan(full_hd(60), K3, Sampling(max_patches=4096)).max_patches == 4096
    assert plan(full_hd(1), K3).max_patches == 16384
    assert plan(noise(28, 28), replace(K3, max_video_patches=4)).max_patches == 65536
    assert plan(full_hd(600), K25).max_patches == 4096


@pytest.mark.parametrize(
    ("limits", "frames", "patches"),
    [
        ({"in_patch_limit_video": 190}, 16, 12),
        ({"in_patch_limit_video": None}, 16, 24),
        ({"in_patch_limit_video": 80, "max_num_frames_each_video": 5}, 5, 16),
        ({"max_num_frames_each_video": 99}, 16, 24),
    ],
)
def test_video_limits_are_read_and_saved(tmp_path, limits, frames, patches):
    encoder, clip = k3_with(tmp_path, **limits), Clip(noise(16, 112, 112), fps=8)
    planned = plan(clip, encoder.config)
    assert (planned.frames, planned.max_patches) == (frames, patches)
    spelled_out = Sampling(num_frames=frames, max_patches=patches)
    assert torch.equal(encoder.encode(clip).tokens, encoder.encode(clip, spelled_out).tokens)
    assert plan(clip, encoder.config, Sampling(num_frames=8)).frames == 8

    encoder.save_pretrained(tmp_path / "saved")
    saved = Encoder.from_pretrained(tmp_path / "saved")
    assert saved.config == encoder.config
    assert saved.model.identity.fingerprint == encoder.model.identity.fingerprint == K3_FINGERPRINT


def test_k25_sets_no_video_limit():
    assert not any(Encoder.from_pretrained(CHECKPOINTS / "kimi-k25-tiny").config.video_limits.values())


@pytest.mark.parametrize("stale_file", [False, True])
def test_a_siglip_saved_by_transformers_keeps_its_mean_and_filter(tmp_path, stale_file):
    model, processor = tiny_siglip(tmp_path, image_mean=[0.1, 0.2, 0.3], image_std=[0.4, 0.3, 0.2], resample=2)
    assert not (tmp_path / "preprocessor_config.json").exists()
    if stale_file:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps({"resample": 3}))
    image = noise(40, 40)
    expected = model.vision_model(**processor(images=image, return_tensors="pt")).pooler_output
    assert relative_error(Encoder.from_pretrained(tmp_path).encode(image).vectors, F.normalize(expected)) < 1e-5


@pytest.mark.parametrize("prefix", ["", "vision_model."])
@pytest.mark.parametrize("head", [True, False])
def test_a_siglip_vision_model(tmp_path, prefix, head):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(image_size=16, patch_size=4, vision_use_head=head, **sizes)
    (model := transformers.SiglipVisionModel(config).eval()).save_pretrained(tmp_path / "saved")
    tensors = load_file(tmp_path / "saved" / "model.safetensors")
    save_file({prefix + k.removeprefix("vision_model."): v for k, v in tensors.items()}, tmp_path / "model.safetensors")
    shutil.copy(tmp_path / "saved" / "config.json", tmp_path)

    encoder, image = Encoder.from_pretrained(tmp_path, device="cpu"), noise(16, 16)
    output = model(torch.tensor(image).permute(2, 0, 1)[None] / 127.5 - 1)
    expected = output.pooler_output if head else output.last_hidden_state.mean(1)
    assert relative_error(encoder.encode(image).vectors, F.normalize(expected)) < 1e-5
    with pytest.raises(ValueError, match="has no text encoder"):
        encoder.encode_text("a cat")


@pytest.mark.parametrize("config", ["Siglip2Config", "Siglip2VisionConfig"])
def test_naflex_is_refused_by_name(tmp_path, config):
    getattr(transformers, config)().save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="NaFlex"):
        Encoder.from_pretrained(tmp_path)
