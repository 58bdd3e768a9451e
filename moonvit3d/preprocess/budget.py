"""Fits an input into `max_tokens`: first fewer patches per frame, then fewer groups."""

from typing import NamedTuple

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import MediaError
from moonvit3d.media import Source
from moonvit3d.preprocess.geometry import fit_frame

_FLOOR_PATCHES = 256  # 224x224 for K2.5; for smaller frames the floor is half of what they would have had
_MIN_USE = 0.7


class Choice(NamedTuple):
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


def fit_budget(config: MoonViT3DConfig, source: Source, groups: int, max_patches: int, max_tokens: int) -> Choice:
    resolutions = _resolutions(config, source, max_patches)
    if min(resolutions) > max_tokens:
        raise MediaError(
            f"{source.name}: does not fit in max_tokens={max_tokens}. The smallest budget that works is "
            f"{min(resolutions)}; for less, lower max_patches too."
        )
    choices = []
    for per_group, limit in resolutions.items():
        if kept := min(groups, max_tokens // per_group):
            choices.append(Choice(kept, limit, kept * per_group))
    # Groups come in whole numbers, so the most groups can leave much of a small budget unused.
    usable = min(max_tokens, groups * max(resolutions))
    well_used = [choice for choice in choices if choice.tokens >= _MIN_USE * usable]
    return max(well_used) if well_used else max(choices, key=lambda choice: choice.tokens)
