"""Our tower inside transformers' Kimi."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers

from helpers import random_patches, relative_error, run_example, tiny_kimi
from moonvit3d import Encoder, MoonViT3D
from moonvit3d.model.tower import Tower
from moonvit3d.vlm import swap_vision_tower


@pytest.fixture
def inputs():
    (images, image_grids), (videos, video_grids) = (
        random_patches([(1, 4, 6), (1, 2, 2)]),
        random_patches([(4, 4, 4), (3, 4, 4)]),
    )
    ids = torch.tensor([[5, *[90] * 6, 7, *[91] * 8, 8, 90, 9]])
    media = {
        "pixel_values": images,
        "image_grid_thw": image_grids,
        "pixel_values_videos": videos,
        "video_grid_thw": video_grids,
    }
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **media}


@torch.no_grad()
def test_logits_and_generation_are_unchanged(inputs):
    original = tiny_kimi()
    swapped = swap_vision_tower(swap_vision_tower(copy.deepcopy(original)))
    assert isinstance(swapped.model.vision_tower.tower, Tower)
    torch.testing.assert_close(swapped(**inputs).logits, original(**inputs).logits, atol=1e-4, rtol=0)
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=8, do_sample=False) for model in (swapped, original)))


def test_dtype_and_frozen_weights_carry_over(inputs):
    model = tiny_kimi().to(torch.bfloat16)
    model.model.vision_tower.requires_grad_(False)
    tower = swap_vision_tower(model).model.vision_tower
    assert {(parameter.dtype, parameter.requires_grad) for parameter in tower.parameters()} == {(torch.bfloat16, False)}
    assert model(**inputs).logits.isfinite().all()


def test_a_swapped_model_trains_saves_and_loads(inputs, tmp_path):
    model = swap_vision_tower(tiny_kimi()).train()
    model.gradient_checkpointing_enable()
    model(**inputs, use_cache=False).logits.square().mean().backward()
    assert model.model.vision_tower.tower.grad_checkpointing
    torch.optim.SGD(model.model.vision_tower.parameters(), lr=1).step()
    expected = model.eval()(**inputs).logits

    model.save_pretrained(tmp_path)
    loaded, report = transformers.Kimi_K25ForConditionalGeneration.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    assert relative_error(loaded(**inputs).logits, expected) < 1e-5
    other = swap_vision_tower(tiny_kimi())
    other.load_state_dict(loaded.state_dict())
    assert relative_error(other(**inputs).logits, expected) < 1e-5


@torch.no_grad()
def test_a_tuned_encoder_goes_back_into_kimi(inputs, tmp_path):
    (model := tiny_kimi()).save_pretrained(tmp_path / "kimi")
    encoder, before = Encoder.from_pretrained(tmp_path / "kimi"), model(**inputs).logits
    assert relative_error(swap_vision_tower(model, encoder)(**inputs).logits, before) < 1e-5

    for parameter in encoder.model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    swap_vision_tower(model, encoder).save_pretrained(tmp_path / "tuned")
    stock = transformers.Kimi_K25ForConditionalGeneration.from_pretrained(tmp_path / "tuned")
    assert (
        relative_error(stock(**inputs).logits, model(**inputs).logits)
        < 1e-5
        < relative_error(stock(**inputs).logits, before)
    )
    assert Encoder.from_pretrained(tmp_path / "tuned").model.identity.fingerprint == encoder.model.identity.fingerprint

    with pytest.raises(ValueError, match="frames_apart=True"):
        swap_vision_tower(model, Encoder.from_pretrained(tmp_path / "kimi", frames_apart=True))
    with pytest.warns(UserWarning, match="Kimi keeps its own"):
        swap_vision_tower(model, MoonViT3D(replace(encoder.config, text_hidden_size=5)))


def test_other_models_are_refused():
    with pytest.raises(ValueError, match=r"VideoLM\.attach"):
        swap_vision_tower(torch.nn.Linear(1, 1))


def test_the_example(capsys):
    assert run_example("swap_kimi_tower.py", capsys) == "same tokens: True\n"
