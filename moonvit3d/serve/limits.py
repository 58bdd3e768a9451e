"""Refuses too much work, from the inputs' metadata alone."""

from collections.abc import Sequence

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference.planning import plan
from moonvit3d.media import Source
from moonvit3d.sampling import Sampling
from moonvit3d.serve.settings import Settings

_LEAST_GROUP_PATCHES = 16384


def check_pixels(sources: Sequence[Source], settings: Settings) -> None:
    """They count together, since all of a request's inputs can be decoded at once."""
    pixels = sum(source.width * source.height for source in sources)
    _check(sources[-1], pixels, settings.limits.pixels, "pixels", "Scale the inputs down, or send fewer.")


def check_frames(sources: Sequence[Source], sampling: Sampling, config: MoonViT3DConfig, settings: Settings) -> None:
    frames, remedy = 0, "In its sampling, set fps, num_frames or end_seconds."
    for source in sources:
        frames += plan(source, config, sampling).frames
        _check(source, frames, settings.limits.frames, "sampled frames", remedy)


def check_tokens(
    sources: Sequence[Source], samplings: Sequence[Sampling], config: MoonViT3DConfig, settings: Settings
) -> None:
    """The request's visual tokens, and the patches of its largest group."""
    tokens, group_limit = 0, settings.limits.group_patches or _usual_group_patches(config, settings.sampling)
    for source, sampling in zip(sources, samplings, strict=True):
        planned = plan(source, config, sampling)
        tokens += planned.tokens
        _check(source, tokens, settings.limits.tokens, "visual tokens", "In its sampling, set max_tokens.")

        frames = min(planned.frames, sampling.frames_per_group or config.frames_per_group)
        patches = frames * planned.grid_hw[0] * planned.grid_hw[1]
        _check(source, patches, group_limit, "patches in a group", "In its sampling, lower max_patches.")


def _check(source: Source, count: int, limit: int, unit: str, remedy: str) -> None:
    if count > limit:
        raise ValueError(f"{source.name}: takes the request to {count:,} {unit}, over the limit of {limit:,}. {remedy}")


def _usual_group_patches(config: MoonViT3DConfig, sampling: Sampling) -> int:
    """With a quarter to spare, since `max_patches` is a ceiling before each side is rounded up."""
    frame = sampling.max_patches or config.max_frame_patches
    usual = max(config.max_image_patches, frame * (sampling.frames_per_group or config.frames_per_group))
    return max(_LEAST_GROUP_PATCHES, usual + usual // 4)
