"""Embeds the sample video with SmolVLM2's released weights, and has its language model describe it."""

from pathlib import Path

from moonvit3d import Sampling
from moonvit3d.vlm import VideoLM

vlm = VideoLM.from_pretrained("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
print(vlm.encoder)

# What `ask` chooses for a file on a CPU: these weights never learned groups, so only frames that agree are pooled.
sampling = Sampling(max_patches=448, split_at_motion=True, frames_apart=True, reuse_patches=True)
video = vlm.encoder.encode(Path(__file__).with_name("sample.mp4"), sampling, progress=True)
groups = video.tokens.split(video.tokens_per_group.tolist())
for start, end, tokens in zip(video.start_seconds, video.end_seconds, groups, strict=True):
    print(f"{start:.1f} to {end:.1f} s: tokens {tuple(tokens.shape)}")

print(vlm.ask(video, "Describe this video in one sentence.", max_new_tokens=64))
