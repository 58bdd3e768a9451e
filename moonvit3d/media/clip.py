"""A video given as frames: in memory, in image files, or arriving one by one."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image

from moonvit3d._utils.checks import require_number
from moonvit3d.errors import MediaError
from moonvit3d.media.files import open_path, translating_os_errors
from moonvit3d.media.headers.images import JoinedJpegs
from moonvit3d.media.image import ImageSource, open_image
from moonvit3d.media.source import Pixels, Shortcuts, Source, check_size, letterbox, scale_to


@dataclass(frozen=True, eq=False)
class Clip:
    """A video given as frames. Every frame is used, unless the `Sampling` sets `fps` or `num_frames`.

    Args:
        frames: A uint8 (T, H, W, 3) array or tensor, or any iterable of arrays, PIL images or paths of image files,
            such as a camera or `sorted(folder.glob("*.jpg"))`. A file is read only if its frame is sampled.
        fps: The rate of those frames.

    Raises:
        MediaError: The frames have another type, dtype or shape.
    """

    frames: Any
    fps: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "fps", require_number("A Clip's fps", self.fps))
        if isinstance(self.frames, str | bytes) or not isinstance(self.frames, Iterable):
            raise MediaError(
                f"A Clip takes frames, not a {type(self.frames).__name__}. "
                "Pass a file without Clip, and a folder of frames as a sorted list of its image paths."
            )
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
        raise MediaError(f"{name}: a frame is an array, a tensor, a PIL image or a path, not a {type(frame).__name__}.")
    check_layout(name, frame, "H, W, 3")
    check_size(name, frame.shape[1], frame.shape[0])
    return np.array(frame.cpu().numpy() if hasattr(frame, "cpu") else frame, order="C")


class ClipSource(Source):
    name = "Clip"
    tolerance = 1e-7  # the times are exact
    _first: Pixels = np.empty(0, np.uint8)
    _last_file: tuple[str | None, Pixels] = (None, _first)

    def __init__(self, clip: Clip) -> None:
        self._fps = self.own_fps = clip.fps
        self._length = len(clip.frames) if hasattr(clip.frames, "__len__") else None
        self.duration = None if self._length is None else self._length / clip.fps
        self._indexable = clip.frames if hasattr(clip.frames, "shape") or isinstance(clip.frames, Sequence) else None
        self._rest = iter(clip.frames if self._indexable is None else [clip.frames[0]] if self._length else [])
        first = next(self._rest, None)
        if first is None:
            raise MediaError("Clip: has no frames. If it is a generator, it may have been used up already.")
        self._first = self._pixels(first)
        self.height, self.width = self._first.shape[:2]

    def frame_times(self) -> Sequence[float]:
        return [index / self._fps for index in range(self._length or 0)]

    def frames_at(
        self, times: Iterable[float], tolerance: float, shortcuts: Shortcuts | None = None
    ) -> Iterator[Pixels]:
        frames, position, frame = chain([self._first], self._rest), -1, None
        for seconds in times:
            wanted = math.floor((seconds + tolerance) * self._fps)
            if self._indexable is not None:
                frame = self._indexable[min(wanted, len(self._indexable) - 1)] if wanted else self._first
            else:
                while position < wanted:  # never reads ahead, so a live frame is passed on as soon as it arrives
                    try:
                        frame, position = next(frames), position + 1
                    except StopIteration:
                        return
            yield scale_to(letterbox(self._pixels(frame), self.width, self.height), self.width, self.height)

    def _pixels(self, frame: object) -> Pixels:
        if frame is self._first:  # converted already, and it may have alpha
            return self._first
        if not isinstance(frame, str | os.PathLike):
            return array_pixels(self.name, frame)

        name, image = os.fsdecode(frame), None
        if name != self._last_file[0]:  # a rate above the clip's own repeats frames
            with open_path(name) as file:
                with translating_os_errors(name), suppress(JoinedJpegs):
                    image = open_image(name, file)
                if not isinstance(image, ImageSource):
                    raise MediaError(f"{name}: is not a still image, as each file in a Clip must be. Leave it out.")
                self._last_file = name, image.picture.to_array()
            self.warnings += tuple(message for message in image.warnings if message not in self.warnings)
        return self._last_file[1]
