"""Embeds the sample video with SmolVLM2's released weights."""

from pathlib import Path

from moonvit3d import Encoder, Sampling

video = Path(__file__).with_name("sample.mp4")
encoder = Encoder.from_pretrained("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
print(encoder)
for group in encoder.stream(video, Sampling(max_patches=448)):
    print(f"{group.start_seconds.item():.1f} to {group.end_seconds.item():.1f} s: tokens {tuple(group.tokens.shape)}")
