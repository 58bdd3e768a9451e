"""How large a frame becomes. The one copy of this arithmetic."""

import math
from typing import NamedTuple

from moonvit3d.config import MoonViT3DConfig


class Geometry(NamedTuple):
    width: int  # after resizing, before the right and bottom edges are padded or cropped to the grid
    height: int
    rows: int  # of patches
    columns: int


def fit_frame(config: MoonViT3DConfig, width: int, height: int, max_patches: int) -> Geometry:
    return (_shrink_and_pad if config.resize == "pad" else _stretch)(config, width, height, max_patches)


def _shrink_and_pad(config: MoonViT3DConfig, width: int, height: int, max_patches: int) -> Geometry:
    """Moonshot's rule. Padding comes after the limit, which is why that is soft."""
    patch, merge = config.patch_size, config.merge_size
    patches = max(1, width // patch) * max(1, height // patch)
    side = config.max_side_patches * patch
    scale = min(1.0, math.sqrt(max_patches / patches), side / width, side / height)
    width, height = max(1, int(width * scale)), max(1, int(height * scale))
    rows, columns = (merge * math.ceil(pixels / (patch * merge)) for pixels in (height, width))
    return Geometry(width, height, rows, columns)


def _stretch(config: MoonViT3DConfig, width: int, height: int, max_patches: int) -> Geometry:
    """For inflated towers, which never saw padding. A frame is enlarged up to the trained patch count, no further."""
    patch, merge = config.patch_size, config.merge_size
    patches = min(max_patches, max(math.prod(config.position_table_size), width * height / patch**2))
    windows = patches / merge**2
    longest = min(windows, config.max_side_patches // merge)  # a thin strip keeps one window across, and the limit
    rows, columns = (
        merge * max(1, round(min(math.sqrt(windows * aspect), longest))) for aspect in (height / width, width / height)
    )
    return Geometry(columns * patch + config.crop_pixels, rows * patch + config.crop_pixels, rows, columns)
