"""A video given as frames: in memory, in image files, or arriving one by one."""

import io
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from moonvit3d._utils.checks import require_number
from moonvit3d.errors import MediaError
from moonvit3d.media.arrays import array_pixels, check_layout, is_column
from moonvit3d.media.files import open_path, translating_os_errors
from moonvit3d.media.headers.images import JoinedJpegs
from moonvit3d.media.image import ImageSource, open_image
from moonvit3d.media.source import DEFAULT_FPS, Pixels, Shortcuts, Source, letterbox, scale_to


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
        if is_column(self.frames):
            object.__setattr__(self, "frames", list(self.frames))
        elif hasattr(self.frames, "shape"):
            check_layout("Clip", self.frames, 4)

    def __repr__(self) -> str:
        frames = tuple(getattr(self.frames, "shape", ())) or type(self.frames).__name__
        return f"Clip(frames={frames}{f', fps={self.fps:g}' if self.fps else ''})"


class ClipSource(Source):
    name = "Clip"
    tolerance = 1e-7  # the times are exact
    _first: Pixels = np.empty(0, np.uint8)
    _last_file: tuple[object, Pixels] = (None, _first)

    def __init__(self, clip: Clip) -> None:
        self._length = len(clip.frames) if hasattr(clip.frames, "__len__") else None
        self.own_fps = clip.fps
        self._set_rate(clip.fps or DEFAULT_FPS)
        self._indexable = clip.frames if hasattr(clip.frames, "shape") or isinstance(clip.frames, Sequence) else None
        self._rest = iter(clip.frames if self._indexable is None else [clip.frames[0]] if self._length else [])
        first = next(self._rest, None)
        if first is None:
            raise MediaError("Clip: has no frames. If it is a generator, it may have been used up already.")
        self._first = self._pixels(first)
        self.height, self.width = self._first.shape[:2]

    def assume_fps(self, fps: float) -> None:
        self.own_fps = self.own_fps or fps
        self._set_rate(self.own_fps)

    def _set_rate(self, fps: float) -> None:
        self._fps, self.duration = fps, None if self._length is None else self._length / fps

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
        if isinstance(frame, Image.Image):
            return ImageSource(self.name, frame).picture.to_array()
        if hasattr(frame, "shape"):
            return array_pixels(self.name, frame)
        if not isinstance(frame, str | os.PathLike | bytes):
            raise MediaError(
                f"Clip: a frame is an array, a tensor, a PIL image, a path or bytes, not a {type(frame).__name__}."
            )

        if frame != self._last_file[0]:  # a rate above the clip's own repeats frames
            name = self.name if isinstance(frame, bytes) else os.fsdecode(frame)
            with io.BytesIO(frame) if isinstance(frame, bytes) else open_path(name) as file:
                self._last_file = frame, self._read_file(name, file)
        return self._last_file[1]

    def _read_file(self, name: str, file: BinaryIO) -> Pixels:
        image = None
        with translating_os_errors(name), suppress(JoinedJpegs):
            image = open_image(name, file)
        if not isinstance(image, ImageSource):
            raise MediaError(f"{name}: is not a still image, as each file in a Clip must be. Leave it out.")
        self.add_warnings(image.warnings)
        return image.picture.to_array()
