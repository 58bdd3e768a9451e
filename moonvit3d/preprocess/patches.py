"""From a frame's pixels to the model's patches."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from moonvit3d.config import Chessboard, MoonViT3DConfig
from moonvit3d.media.source import Pixels, Strip
from moonvit3d.preprocess.sizes import Geometry


def _blend(image: Image.Image, board: Chessboard | None, top: int = 0) -> Image.Image:
    """Removes transparency. `top` is the image's first row within its frame."""
    if image.mode == "RGB":
        return image
    if board is None:
        background = Image.new("RGB", image.size, "white")
    else:
        rows, columns = (
            pixels // board.square_pixels % 2 == 1 for pixels in (top + np.arange(image.height), np.arange(image.width))
        )
        levels = np.where(rows[:, None] ^ columns, np.uint8(board.other), np.uint8(board.top_left))
        background = Image.fromarray(levels).convert("RGB")
    background.paste(image, mask=image)
    return background


def resize_frame(pixels: Pixels, geometry: Geometry, config: MoonViT3DConfig) -> Pixels:
    return resize_strips([Strip(Image.fromarray(pixels), 0, len(pixels))], geometry, config)


def resize_strips(strips: Iterable[Strip], geometry: Geometry, config: MoonViT3DConfig) -> Pixels:
    """Resizes a frame that comes in strips, and removes its transparency.

    Pillow resizes across and then down. Doing the first step strip by strip gives the same bytes.
    """
    board, resample = config.chessboard, Image.Resampling[config.resample.upper()]
    narrowed = None
    for strip, top, height in strips:
        if not (board and board.after_resize):
            strip = _blend(strip, board, top)
        if strip.mode == "RGBA" and (strip.width, height) != (geometry.width, geometry.height):
            strip = strip.convert("RGBa")  # premultiplied through both steps, as Pillow does it
        narrowed = narrowed or Image.new(strip.mode, (geometry.width, height))
        narrowed.paste(strip.resize((geometry.width, strip.height), resample), (0, top))
    assert narrowed is not None
    resized = narrowed.resize((geometry.width, geometry.height), resample)
    if config.resize == "round_up":
        resized = resized.resize((geometry.columns * config.patch_size, geometry.rows * config.patch_size), resample)
    return np.asarray(_blend(resized.convert("RGBA") if resized.mode == "RGBa" else resized, board))


def cut_patches(frames: Sequence[Pixels], geometry: Geometry, config: MoonViT3DConfig) -> Tensor:
    """From resized frames to uint8 (frames * rows * columns, 3, P, P). Any padding is black."""
    size = config.patch_size
    height, width = geometry.rows * size, geometry.columns * size
    canvas = np.zeros((len(frames), height, width, 3), np.uint8)
    for target, frame in zip(canvas, frames, strict=True):
        target[: frame.shape[0], : frame.shape[1]] = frame[:height, :width]
    patches = rearrange(canvas, "t (h ph) (w pw) c -> (t h w) c ph pw", ph=size, pw=size)
    return torch.from_numpy(np.ascontiguousarray(patches))


def normalise(patches: Tensor, config: MoonViT3DConfig) -> Tensor:
    """uint8 to float32, on the device where the patches are."""
    statistics = torch.tensor([config.image_mean, config.image_std], device="cpu", pin_memory=patches.is_cuda)
    mean, std = statistics.to(patches.device, non_blocking=patches.is_cuda)[..., None, None]
    return patches.to(torch.float32).div_(255).sub_(mean).div_(std)
