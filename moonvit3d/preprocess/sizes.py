"""How large a frame becomes, and how an input is fitted into `max_tokens`: first fewer patches, then fewer groups."""

import math
from typing import NamedTuple

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import MediaError
from moonvit3d.media import Source


class Geometry(NamedTuple):
    width: int  # after resizing, before the frame is padded, cropped or resized again to fill the grid
    height: int
    rows: int  # of patches
    columns: int


def fit_frame(config: MoonViT3DConfig, width: int, height: int, max_patches: int) -> Geometry:
    return (_stretch if config.resize == "stretch" else _shrink_and_pad)(config, width, height, max_patches)


def _shrink_and_pad(config: MoonViT3DConfig, width: int, height: int, max_patches: int) -> Geometry:
    """Moonshot's rule. Padding is added after scaling, so the result can be slightly over `max_patches`."""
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


_FLOOR_PATCHES = 256  # 224x224 for K2.5. A budget shrinks frames to this, or to half their patches if that is less
_MIN_USE = 0.7  # the share of the budget that a choice must use to be preferred for having more groups


class BudgetUse(NamedTuple):
    groups: int
    max_patches: int
    tokens: int


def _resolutions(config: MoonViT3DConfig, source: Source, max_patches: int) -> dict[int, int]:
    """Tokens per group -> a patch limit that gives them, from the unbudgeted size down to the floor."""
    full = fit_frame(config, source.width, source.height, max_patches)
    ceiling = min(max_patches, full.rows * full.columns)
    floor = max(1, min(_FLOOR_PATCHES, ceiling // 2))
    found = {config.count_tokens(full.rows, full.columns): max_patches}
    limit = ceiling
    while limit > floor:
        limit = max(floor, limit - max(1, limit // 100))
        geometry = fit_frame(config, source.width, source.height, limit)
        found.setdefault(config.count_tokens(geometry.rows, geometry.columns), limit)
    return found


def fit_budget(config: MoonViT3DConfig, source: Source, groups: int, max_patches: int, max_tokens: int) -> BudgetUse:
    resolutions = _resolutions(config, source, max_patches)
    if min(resolutions) > max_tokens:
        raise MediaError(
            f"{source.name}: does not fit in max_tokens={max_tokens}. The smallest budget that works is "
            f"{min(resolutions)}; for less, lower max_patches too."
        )
    choices = []
    for per_group, limit in resolutions.items():
        if kept := min(groups, max_tokens // per_group):
            choices.append(BudgetUse(kept, limit, kept * per_group))
    # Groups come in whole numbers, so the most groups can leave much of a small budget unused.
    usable = min(max_tokens, groups * max(resolutions))
    well_used = [choice for choice in choices if choice.tokens >= _MIN_USE * usable]
    return max(well_used) if well_used else max(choices, key=lambda choice: choice.tokens)
