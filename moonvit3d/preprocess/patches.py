"""From a frame's pixels to the model's patches."""

from collections.abc import Sequence

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from moonvit3d.config import Chessboard, MoonViT3DConfig
from moonvit3d.media import Pixels, over_white
from moonvit3d.media.source import over_background
from moonvit3d.preprocess.geometry import Geometry


def _blend(pixels: Pixels, board: Chessboard | None) -> Pixels:
    if board is None or pixels.shape[2] == 3:
        return over_white(pixels)
    rows, columns = (np.arange(side) // board.square_pixels % 2 == 1 for side in pixels.shape[:2])
    levels = np.where(rows[:, None] ^ columns, np.uint8(board.other), np.uint8(board.top_left))
    return over_background(pixels, Image.fromarray(levels).convert("RGB"))


def _resize(pixels: Pixels, geometry: Geometry, config: MoonViT3DConfig) -> Pixels:
    board = config.chessboard
    if not (board and board.after_resize):
        pixels = _blend(pixels, board)
    if pixels.shape[:2] != (geometry.height, geometry.width):
        resample = Image.Resampling[config.resample.upper()]
        pixels = np.asarray(Image.fromarray(pixels).resize((geometry.width, geometry.height), resample))
    return _blend(pixels, board)


def cut_patches(frames: Sequence[Pixels], geometry: Geometry, config: MoonViT3DConfig) -> Tensor:
    """uint8 (frames * rows * columns, 3, P, P). What the resized frames do not fill is black."""
    size = config.patch_size
    height, width = geometry.rows * size, geometry.columns * size
    canvas = np.zeros((len(frames), height, width, 3), np.uint8)
    for target, frame in zip(canvas, frames, strict=True):
        target[: geometry.height, : geometry.width] = _resize(frame, geometry, config)[:height, :width]
    patches = rearrange(canvas, "t (h ph) (w pw) c -> (t h w) c ph pw", ph=size, pw=size)
    return torch.from_numpy(np.ascontiguousarray(patches))


def normalise(patches: Tensor, config: MoonViT3DConfig) -> Tensor:
    """uint8 to float32, on the device where the patches are."""
    mean, std = torch.tensor([config.image_mean, config.image_std], device=patches.device)[..., None, None]
    return patches.to(torch.float32).div_(255).sub_(mean).div_(std)
