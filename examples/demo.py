"""The architecture on released weights: joint groups of 4 frames, pooled over time, and read by a language model."""

from pathlib import Path

from moonvit3d.vlm import VideoLM

# These weights never learned from groups, so joint attention has to be asked for. Kimi's have it by default.
vlm = VideoLM.from_pretrained("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", frames_apart=False)
config = vlm.encoder.config
print(vlm.encoder)

for group in vlm.encoder.stream(Path(__file__).with_name("sample.mp4")):
    frames, rows, columns = group.grid_thw[0].tolist()
    print(f"\n{group.start_seconds.item():g} to {group.end_seconds.item():g} s: {frames} frames attend to each other")
    print(f"  tower      {(frames, rows, columns, config.hidden_size)}  frames, patch rows, patch columns, width")
    print(f"  pool       {(rows, columns, config.hidden_size)}     the mean over time")
    print(
        f"  projector  {tuple(group.tokens.shape)}         {config.merge_size}x{config.merge_size} patches make a token"
    )
    print(" ", vlm.ask(group, "Describe this video in one sentence.", max_new_tokens=48))
