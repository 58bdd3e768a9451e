"""Frames that the caller supplies: arrays and tensors in either order of axes, and `Clip`. It does not import torch."""

import io
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from moonvit3d._utils.checks import require_number
from moonvit3d.errors import MediaError
from moonvit3d.media.files import open_path, translating_os_errors
from moonvit3d.media.headers.images import JoinedJpegs
from moonvit3d.media.image import ImageSource, open_image
from moonvit3d.media.source import DEFAULT_FPS, EXACT_TOLERANCE, Pixels, Shortcuts, Source, check_size, fit_inside

_NO_MORE = object()  # not None, which a camera that fails may yield
_LAYOUTS = {3: "(H, W, 3) or (3, H, W)", 4: "(T, H, W, 3) or (T, 3, H, W)"}


@dataclass(frozen=True, eq=False)
class Clip:
    """A video given as frames. Every frame is used, unless the `Sampling` sets `fps` or `num_frames`.

    Args:
        frames: An array or tensor, (T, H, W, 3) or (T, 3, H, W), of uint8 or of floats from 0 to 1, on any device.
            Or any iterable of such frames, of PIL images, or of image files as paths or bytes, such as a camera or
            `sorted(folder.glob("*.jpg"))`. A file is read only if its frame is sampled.
        fps: The rate of those frames. By default, the rate at which the model samples video.

    Raises:
        MediaError: The frames have another type, dtype or shape.
    """

    frames: Any
    fps: float | None = None

    def __post_init__(self) -> None:
        if self.fps is not None:
            object.__setattr__(self, "fps", require_number("A Clip's fps", self.fps))
        if isinstance(self.frames, str | bytes) or not isinstance(self.frames, Iterable):
            raise MediaError(
                f"A Clip takes frames, not a {type(self.frames).__name__}. "
                "Pass a file without Clip, and a folder of frames as a sorted list of its image paths."
            )
        if _is_column(self.frames):
            object.__setattr__(self, "frames", list(self.frames))
        elif hasattr(self.frames, "shape"):
            _check_layout("Clip", self.frames, 4)

    def __repr__(self) -> str:
        frames = tuple(getattr(self.frames, "shape", ())) or type(self.frames).__name__
        return f"Clip(frames={frames}{f', fps={self.fps:g}' if self.fps else ''})"


class ClipSource(Source):
    name, tolerance = "Clip", EXACT_TOLERANCE

    def __init__(self, clip: Clip) -> None:
        self._frames, self.own_fps = clip.frames, clip.fps
        self._length = len(clip.frames) if hasattr(clip.frames, "__len__") else None
        self._set_rate(clip.fps or DEFAULT_FPS)
        self._is_indexable = hasattr(clip.frames, "shape") or isinstance(clip.frames, Sequence)

        rest = (clip.frames[index] for index in range(self._length or 0)) if self._is_indexable else iter(clip.frames)
        if (first := next(rest, None)) is None:
            raise MediaError("Clip: has no frames. If it is a generator, it may have been used up already.")
        self._first = self._pixels(first)
        self._unread: Iterator[object] | None = rest  # of the first pass over an iterable
        self.height, self.width = self._first.shape[:2]

    def assume_fps(self, fps: float) -> None:
        self.own_fps = self.own_fps or fps
        self._set_rate(self.own_fps)

    def _set_rate(self, fps: float) -> None:
        self._fps, self.duration = fps, None if self._length is None else self._length / fps

    def frame_times(self, keyframes_only: bool = False) -> Sequence[float]:
        return [index / self._fps for index in range(self._length or 0)]

    def frames_at(self, times: Iterable[float], shortcuts: Shortcuts | None = None) -> Iterator[Pixels]:
        rest, self._unread = self._unread or islice(self._frames, 1, None), None
        position, pixels = 0, self._first
        for seconds in times:
            if (wanted := math.floor(seconds * self._fps)) > position:
                if self._is_indexable:
                    frame = self._frames[min(wanted, len(self._frames) - 1)]
                else:  # it never reads ahead, so a live frame is passed on as soon as it arrives
                    frame = next(islice(rest, wanted - position - 1, None), _NO_MORE)
                if frame is _NO_MORE:
                    return
                position, pixels = wanted, fit_inside(self._pixels(frame), self.width, self.height)
            yield pixels

    def _pixels(self, frame: object) -> Pixels:
        if isinstance(frame, Image.Image):
            return ImageSource(self.name, frame).picture.to_array()
        if hasattr(frame, "shape"):
            return array_pixels(self.name, frame)
        if not isinstance(frame, str | os.PathLike | bytes):
            raise MediaError(
                f"Clip: a frame is an array, a tensor, a PIL image, a path or bytes, not a {type(frame).__name__}."
            )

        name = self.name if isinstance(frame, bytes) else os.fsdecode(frame)
        file = io.BytesIO(frame) if isinstance(frame, bytes) else open_path(name)
        with file, translating_os_errors(name), suppress(JoinedJpegs):
            if isinstance(image := open_image(name, file), ImageSource):
                self.add_warnings(image.warnings)
                return image.picture.to_array()
        raise MediaError(f"{name}: is not a still image, as each file in a Clip must be. Leave it out.")


def _is_column(array: Any) -> bool:
    """Whether it is a one-dimensional array of objects or strings, such as a pandas Series of paths."""
    return len(getattr(array, "shape", ())) == 1 and getattr(array.dtype, "kind", "") in ("O", "U", "T")


def _check_layout(name: str, array: Any, dimensions: int) -> None:
    """Refuse what is not an image (3 dimensions) or a clip (4). No pixels are read."""
    shape, kind = tuple(array.shape), type(array).__name__
    if _is_column(array):
        raise MediaError(f"This {kind} holds {shape[0]:,} items, not pixels. Pass them as a list: `.tolist()`.")
    if not hasattr(array, "dtype"):
        raise MediaError(f"This {kind} is not an image or a video. Pass its column of paths as a list: `.tolist()`.")

    dtype = getattr(array.dtype, "name", str(array.dtype)).removeprefix("torch.")  # the name has no byte order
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
    if len(shape) == 4 and shape[0] == 3 and shape[-1] not in (1, 4):  # those are three grey or RGBA frames
        return "If it is (3, T, H, W), swap its first two axes"
    if len(shape) == 3 and dimensions == 4 and 3 in (shape[0], shape[2]):
        return "Pass one image without Clip"
    return "Convert it to RGB" if 2 <= len(shape) <= 4 else "Reshape it"


def array_pixels(name: str, frame: Any) -> Pixels:
    """One frame as uint8 (H, W, 3). It is a copy, since a camera may reuse its buffer."""
    _check_layout(name, frame, 3)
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
    """From 0..1 to 0..255. Values less than half a level outside that range are accepted as rounding errors."""
    low, high = float(floats.min()), float(floats.max())
    if not -0.5 < 255 * low <= 255 * high < 255.5:  # NaN is refused too
        raise MediaError(
            f"{name}: floats must be in the range from 0 to 1, and these run from {low:.4g} to {high:.4g}. "
            "Pass pixels that are not normalised: divide by 255, or clamp what a resize pushed out of range."
        )
    return np.rint(floats.astype(np.float32) * 255)
