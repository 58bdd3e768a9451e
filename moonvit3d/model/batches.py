"""A dense batch of clips, as other video models take it, turned into packed patches."""

import torch
from einops import rearrange
from torch import Tensor

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.sampling import Sampling, sampling_or_default


def pack_clips(clips: Tensor, config: MoonViT3DConfig, sampling: Sampling | None = None) -> tuple[Tensor, Tensor]:
    """(B, T, 3, H, W) -> `pixel_values` and `grid_thw`, with gradients.

    Pixels at the right and bottom that do not fill a merge window are ignored, as a convolution would ignore them.
    """
    sampling, size, window = sampling_or_default(sampling), config.patch_size, config.patch_size * config.merge_size
    _check_clips(clips, window)
    if unused := [name for name in sampling.to_dict() if name not in ("frames_per_group", "frames_apart")]:
        raise ValueError(f"{unused[0]} does not apply to a batch, whose frames are used as given. Use moonvit3d.pack.")
    if (per_group := sampling.frames_per_group or config.frames_per_group) > 1 and config.frames_per_group == 1:
        raise ValueError(f"frames_per_group is {per_group}, but this model was trained on single frames. Leave it out.")

    frames, (height, width) = clips.shape[1], (side // window * window for side in clips.shape[3:])
    grids = [(min(per_group, frames - first), height // size, width // size) for first in range(0, frames, per_group)]
    pixels = rearrange(clips[..., :height, :width], "b t c (h ph) (w pw) -> (b t h w) c ph pw", ph=size, pw=size)
    return pixels, torch.tensor(grids * len(clips), device="cpu")


def _check_clips(clips: Tensor, min_side: int) -> None:
    if not isinstance(clips, Tensor):
        raise ValueError(
            f"A batch must be a tensor, not {type(clips).__name__}. For other media, use batch = moonvit3d.pack(...), "
            "and then model(batch.pixel_values, batch.grid_thw) or model.embed(batch)."
        )
    if clips.ndim != 5 or clips.shape[2] != 3 or not clips.numel() or min(clips.shape[3:]) < min_side:
        remedy = "Packed patches need their grid_thw, and images a time axis: images[:, None]."
        if clips.ndim == 5:
            remedy = "If the channels are elsewhere, move them there with movedim."
        raise ValueError(
            f"A batch must be (B, T, 3, H, W), at least {min_side} pixels a side, not {tuple(clips.shape)}. {remedy}"
        )
    if not clips.is_floating_point():
        raise ValueError(
            f"A batch must be normalised floats, not {clips.dtype}. Scale it to 0..1, subtract config.image_mean, and "
            "divide by config.image_std."
        )
