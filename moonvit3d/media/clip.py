"""Frames that are already in memory, or that arrive one by one."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image

from moonvit3d._utils.validation import require_number
from moonvit3d.errors import MediaError
from moonvit3d.media.images import ImageSource
from moonvit3d.media.source import Pixels, Source, check_size, scale_to


@dataclass(frozen=True, eq=False)
class Clip:
    """A video given as frames. Every frame is used, unless the `Sampling` sets `fps` or `num_frames`.

    Args:
        frames: A uint8 (T, H, W, 3) array or tensor, or any iterable of arrays or PIL images, such as a camera.
        fps: The rate of those frames.

    Raises:
        MediaError: The frames have another type, dtype or shape.
    """

    frames: Any
    fps: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "fps", require_number("A Clip's fps", self.fps))
        if isinstance(self.frames, str | bytes) or not isinstance(self.frames, Iterable):
            raise MediaError(f"A Clip takes frames, not a {type(self.frames).__name__}. Pass a file without Clip.")
        if hasattr(self.frames, "shape"):
            check_layout("Clip", self.frames, "T, H, W, 3")

    def __repr__(self) -> str:
        return (
            f"Clip(frames={tuple(getattr(self.frames, 'shape', ())) or type(self.frames).__name__}, fps={self.fps:g})"
        )


def check_layout(name: str, array: Any, layout: str) -> None:
    shape, dtype = tuple(array.shape), str(array.dtype).removeprefix("torch.")
    if dtype != "uint8":
        remedy = "Scale it to 0..255, without normalising, and convert it."
    elif len(shape) == 4 and layout == "H, W, 3":
        remedy = "For a video, give its rate too: Clip(frames, fps=...)."
    elif len(shape) != len(layout.split(",")) or shape[-1] != 3:
        channels_first = len(shape) > 2 and 3 in shape[-4:-2]
        remedy = "It looks channels-first: move the channels last." if channels_first else "Convert it to RGB."
    else:
        return
    raise MediaError(f"{name}: must be uint8 of shape ({layout}), and is {dtype} {shape}. {remedy}")


def array_pixels(name: str, frame: Any) -> Pixels:
    """A copy, since a camera may reuse its buffer."""
    if isinstance(frame, Image.Image):
        return ImageSource(name, frame).picture.to_array()
    if not hasattr(frame, "shape"):
        raise MediaError(f"{name}: a frame is an array, a tensor or a PIL image, not a {type(frame).__name__}.")
    check_layout(name, frame, "H, W, 3")
    check_size(name, frame.shape[1], frame.shape[0])
    return np.array(frame.cpu().numpy() if hasattr(frame, "cpu") else frame, order="C")


class ClipSource(Source):
    name = "Clip"
    tolerance = 1e-7  # the times are exact

    def __init__(self, clip: Clip) -> None:
        self._fps = self.own_fps = clip.fps
        self._length = len(clip.frames) if hasattr(clip.frames, "__len__") else None
        self.duration = None if self._length is None else self._length / clip.fps
        self._indexable = clip.frames if hasattr(clip.frames, "shape") or isinstance(clip.frames, Sequence) else None
        self._rest = iter(clip.frames if self._indexable is None else [clip.frames[0]] if self._length else [])
        first = next(self._rest, None)
        if first is None:
            raise MediaError("Clip: has no frames. If it is a generator, it may have been used up already.")
        self._first = array_pixels(self.name, first)
        self.height, self.width = self._first.shape[:2]

    def frame_times(self) -> Sequence[float]:
        return [index / self._fps for index in range(self._length or 0)]

    def frames_at(self, times: Iterable[float], tolerance: float) -> Iterator[Pixels]:
        frames, position, frame = chain([self._first], self._rest), -1, None
        for seconds in times:
            wanted = math.floor((seconds + tolerance) * self._fps)
            if self._indexable is not None:
                frame = self._indexable[min(wanted, len(self._indexable) - 1)]
            else:
                while position < wanted:  # never reads ahead, so a live frame is passed on as soon as it arrives
                    try:
                        frame, position = next(frames), position + 1
                    except StopIteration:
                        return
            yield scale_to(array_pixels(self.name, frame), self.width, self.height)
