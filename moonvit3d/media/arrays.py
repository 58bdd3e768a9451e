"""Arrays and tensors as frames: either order of axes, uint8 or floats, on any device. It does not import torch."""

from typing import Any

import numpy as np

from moonvit3d.errors import MediaError
from moonvit3d.media.source import Pixels, check_size

_LAYOUTS = {3: "(H, W, 3) or (3, H, W)", 4: "(T, H, W, 3) or (T, 3, H, W)"}


def is_column(array: Any) -> bool:
    """Whether it has a shape and yet is only a list of things, as a pandas Series of paths is."""
    return len(getattr(array, "shape", ())) == 1 and getattr(array.dtype, "kind", "") in ("O", "U", "T")


def check_layout(name: str, array: Any, dimensions: int) -> None:
    """Refuse what is not an image (3 dimensions) or a clip (4). No pixels are read."""
    shape, kind = tuple(array.shape), type(array).__name__
    if is_column(array):
        raise MediaError(f"This {kind} holds {shape[0]:,} items, not pixels. Pass them as a list: `.tolist()`.")
    if not hasattr(array, "dtype"):
        raise MediaError(f"This {kind} is not an image or a video. Pass its column of paths as a list: `.tolist()`.")

    dtype = str(array.dtype).removeprefix("torch.")
    if len(shape) == 5:
        problem = "is a batch of videos. Pass them as separate inputs: `list(batch)`"
    elif len(shape) == 4 and dimensions == 3:
        problem = "is a batch of frames where one frame is expected. Join the batches, or pass each as its own input"
    elif len(shape) != dimensions or 3 not in (shape[-3], shape[-1]):
        problem = f"must be {_LAYOUTS[dimensions]}. {_remedy(shape, dimensions)}"
    elif shape[-3] == shape[-1]:
        problem = "is ambiguous: it could be channels-first or channels-last. Pass PIL images instead"
    elif dtype != "uint8" and "float" not in dtype:
        problem = f"holds {dtype}. Convert it to uint8 from 0 to 255, or to floats from 0 to 1"
    else:
        return
    raise MediaError(f"{name}: the shape {shape} {problem}.")


def _remedy(shape: tuple[int, ...], dimensions: int) -> str:
    if len(shape) == 4 and shape[0] == 3:
        return "If it is (3, T, H, W), swap its first two axes"
    if len(shape) == 3 and dimensions == 4 and 3 in (shape[0], shape[2]):
        return "Pass one image without Clip"
    return "Convert it to RGB" if 2 <= len(shape) <= 4 else "Reshape it"


def array_pixels(name: str, frame: Any) -> Pixels:
    """One frame as uint8 (H, W, 3). It is a copy, since a camera may reuse its buffer."""
    check_layout(name, frame, 3)
    is_channels_first = frame.shape[0] == 3
    height, width = frame.shape[1:] if is_channels_first else frame.shape[:2]
    check_size(name, width, height)

    if hasattr(frame, "detach"):  # a torch tensor. NumPy has no bfloat16
        frame = frame.detach().cpu()
        frame = (frame.float() if frame.is_floating_point() else frame).numpy()
    pixels = np.asarray(frame)
    if pixels.dtype != np.uint8:
        pixels = _to_levels(name, pixels)
    return np.array(pixels.transpose(1, 2, 0) if is_channels_first else pixels, np.uint8, order="C")


def _to_levels(name: str, floats: Any) -> Any:
    """From 0..1 to 0..255. An error of under half a level at either end is rounding, and is let through."""
    low, high = float(floats.min()), float(floats.max())
    if not -0.5 < 255 * low <= 255 * high < 255.5:  # also true for NaN
        raise MediaError(
            f"{name}: floats must be in the range from 0 to 1, and these run from {low:.4g} to {high:.4g}. "
            "Pass pixels that are not normalised: divide by 255, or clamp what a resize pushed out of range."
        )
    return np.rint(floats.astype(np.float32) * 255)
