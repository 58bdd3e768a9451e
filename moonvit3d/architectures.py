"""The configs of released models, for building them with random weights and no download."""

from dataclasses import replace
from pathlib import Path

from moonvit3d.config import Chessboard, MoonViT3DConfig

K25 = MoonViT3DConfig()
K3 = MoonViT3DConfig(
    hidden_size=1024,
    intermediate_size=4096,
    num_attention_heads=12,
    qkv_size=1536,
    norm="rmsnorm",
    norm_eps=2**-23,
    bias=False,
    position_interpolation="bilinear",
    projector="mlp_postnorm",
    chessboard=Chessboard(),
    max_image_patches=65536,
    max_frame_patches=16384,
    fps=8,
    max_video_patches=655360,
)
KIMI_VL = MoonViT3DConfig(text_hidden_size=2048, max_image_patches=4096, frames_per_group=1)
LOCATE_ANYTHING = replace(
    KIMI_VL, projector="joined_norm_mlp", resize="round_up", max_image_patches=25600, max_frame_patches=25600
)

# Inflating keeps a 2D tower's function: no RoPE, and a time table that starts at zero.
SIGLIP_BASE = MoonViT3DConfig(
    hidden_size=768,
    intermediate_size=3072,
    num_hidden_layers=12,
    num_attention_heads=12,
    patch_size=16,
    norm_eps=1e-6,
    position_table_size=(14, 14),
    time_embedding="learned",
    rope_theta=None,
    merge_size=1,
    projector="none",
    vector_pooling="attention",
    frames_apart=True,
    single_frames=True,
    resize="stretch",
    max_image_patches=196,
    max_frame_patches=196,
)
SIGLIP_SO400M = replace(
    SIGLIP_BASE,
    hidden_size=1152,
    intermediate_size=4304,
    num_hidden_layers=27,
    num_attention_heads=16,
    patch_size=14,
    position_table_size=(27, 27),
    crop_pixels=6,
    max_image_patches=729,
    max_frame_patches=729,
)

ARCHITECTURES = {"k2.5": K25, "k3": K3, "kimi-vl": KIMI_VL, "siglip-base": SIGLIP_BASE, "siglip-so400m": SIGLIP_SO400M}


def is_architecture(name: object) -> bool:
    """Whether this names one of `ARCHITECTURES`. A checkpoint folder with the same name comes first."""
    return isinstance(name, str) and name in ARCHITECTURES and not any(Path(name).glob("*config.json"))
