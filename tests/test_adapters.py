"""peft's adapters on our tower, alone and inside transformers' Kimi."""

import copy

import peft
import pytest
import torch
import transformers

from helpers import DATA, K25, random_patches, relative_error, tiny_kimi
from moonvit3d import MoonViT3D
from moonvit3d.vlm import VideoLM, swap_vision_tower


def adapt(model, targets, **options):
    """The adapter is random, so that losing it changes the result."""
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


@pytest.fixture
def inputs():
    pixels, grids = random_patches([(1, 4, 6)])
    return {"input_ids": torch.tensor([[5, *[90] * 6, 7]]), "pixel_values": pixels, "image_grid_thw": grids}


@pytest.fixture
def logits(inputs):
    return torch.no_grad()(lambda model: model(**inputs).logits)


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        ("all-linear", {}),
        (["q_proj", "v_proj"], {"use_dora": True}),
        (["fc1"], {"modules_to_save": ["final_layernorm"]}),
        (r".*vision_tower.*\.proj", {}),  # with the patch convolution
    ],
)
def test_adapters_move_between_swapped_and_stock_kimi(tmp_path, logits, targets, options):
    original = tiny_kimi()

    def stock():
        return copy.deepcopy(original)

    def swapped():
        return swap_vision_tower(stock())

    for trained_on in (stock, swapped):
        adapted = adapt(trained_on(), targets, **options)
        expected = logits(adapted)
        assert relative_error(logits(original), expected) > 1e-3
        adapted.save_pretrained(tmp_path / "adapter")
        for loaded_on in (stock, swapped):
            loaded = peft.PeftModel.from_pretrained(loaded_on(), tmp_path / "adapter")
            assert relative_error(logits(loaded), expected) < 1e-5

    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = transformers.Kimi_K25ForConditionalGeneration.from_pretrained(tmp_path / "merged")
    assert relative_error(logits(merged), expected) < 1e-5


def test_swapping_keeps_adapters_and_their_gradients(inputs):
    stock = adapt(tiny_kimi(), "all-linear")
    swapped, gradients = swap_vision_tower(copy.deepcopy(stock)), []
    for model in (stock, swapped):
        model(**inputs).logits.square().mean().backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    assert any("vision_tower" in name and gradient.any() for name, gradient in gradients[1].items())
    torch.testing.assert_close(*gradients)


def test_a_tower_is_saved_only_after_merging(tmp_path):
    model, inputs = MoonViT3D.from_pretrained(K25, device="cpu"), random_patches([(2, 4, 4)])
    adapted = adapt(model, "all-linear")
    expected = model(*inputs)
    with pytest.raises(ValueError, match="merge_and_unload"):
        model.save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.iterdir())

    adapted.merge_and_unload().save_pretrained(tmp_path / "saved")
    assert relative_error(MoonViT3D.from_pretrained(tmp_path / "saved", device="cpu")(*inputs), expected) < 1e-5


def test_a_layer_of_another_shape_is_not_saved(tmp_path):
    model = MoonViT3D.from_pretrained(K25)
    model.projector.proj.fc2 = torch.nn.Linear(model.projector.proj.fc2.in_features, 5)
    with pytest.raises(ValueError, match=r"projector\.proj\.fc2"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("part", ["tower", "language model"])
def test_a_vlm_is_saved_only_after_merging(tmp_path, part):
    vlm = VideoLM.from_pretrained(DATA / "formats" / "pair-v1")
    adapted = adapt(vlm.encoder.model if part == "tower" else vlm.language_model, "all-linear")
    with pytest.raises(ValueError, match="merge_and_unload"):
        vlm.save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.iterdir())

    adapted.merge_and_unload()
    vlm.save_pretrained(tmp_path / "saved")
    loaded = VideoLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.language_model.state_dict(), vlm.language_model.state_dict())
    torch.testing.assert_close(loaded.encoder.model.state_dict(), vlm.encoder.model.state_dict())
