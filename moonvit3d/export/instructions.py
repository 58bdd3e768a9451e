"""What a caller of the exported graph has to do itself."""

import math

from moonvit3d.config import MoonViT3DConfig


def describe_preprocessing(config: MoonViT3DConfig) -> str:
    """Say how to turn frames into the graph's `pixel_values`.

    Args:
        config: The exported model's.

    Returns:
        Numbered steps, one a line.
    """
    size, window = config.patch_size, config.patch_size * config.merge_size
    if config.resize == "pad":
        resize = (
            f"Keeping the aspect ratio, shrink a frame to at most {config.max_frame_patches:,} patches of {size}x{size}"
            f" pixels, and an image to {config.max_image_patches:,}, with Pillow's {config.resample} filter. "
            f"Pad the right and bottom with black to multiples of {window}."
        )
    else:
        trained = min(math.prod(config.position_table_size), config.max_frame_patches)
        resize = (
            f"Resize with Pillow's {config.resample} filter, so that the sides are multiples of {window}, near the "
            f"original aspect ratio, and hold about {trained:,} patches of {size}x{size} pixels."
        )
    if config.crop_pixels:
        resize += f" Make each side {config.crop_pixels} pixels longer than that; the graph ignores them."

    frames = "1 frame" if config.frames_per_group == 1 else f"up to {config.frames_per_group} consecutive frames"
    steps = [
        f"Sample video at {config.fps:g} frames per second, as RGB. A group is {frames}, or one image.",
        resize,
        f"Divide by 255, subtract {config.image_mean} and divide by {config.image_std}.",
        "Stack groups of one size and length as float32 (groups, frames, 3, height, width). Never repeat a frame to "
        "fill a group: run a shorter group separately.",
    ]
    return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))
