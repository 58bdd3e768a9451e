"""Puts our tower into transformers' Kimi K2.5. A small random Kimi stands in for the 595 GB one."""

from pathlib import Path

import torch
from transformers import Kimi_K25Config, Kimi_K25ForConditionalGeneration

from moonvit3d import MoonViT3DConfig, Sampling, pack
from moonvit3d.vlm import swap_vision_tower

small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
text = small | {"model_type": "llama", "vocab_size": 100}
model = Kimi_K25ForConditionalGeneration(
    Kimi_K25Config(vision_config=small, text_config=text, projection_hidden_size=64)
)

video = pack([Path(__file__).with_name("sample.mp4")], MoonViT3DConfig(), Sampling(max_patches=64))
before = torch.cat(model.model.get_video_features(video.pixel_values, video.grid_thw).pooler_output)
swap_vision_tower(model)
after = torch.cat(model.model.get_video_features(video.pixel_values, video.grid_thw).pooler_output)
print("same tokens:", torch.allclose(before, after, atol=1e-4))
