"""What every kind of input has in common, and the limits on all of them."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from moonvit3d.errors import MediaError, MediaWarning
from moonvit3d.media.dates import sidecar_date

Pixels = NDArray[np.uint8]  # (H, W, 3), or (H, W, 4) until the transparency has been blended away

DEFAULT_FPS = 2.0  # where there is no model to set the rate
MAX_PIXELS = 2**28  # above a 200-megapixel phone photo
MAX_SIDE = 1_000_000  # resizing takes memory for each row and column
MAX_SAMPLES = 2_000_000  # 11 days at 2 frames per second
HOLD_SECONDS = 45  # a frame that stays on screen for longer is sampled only once
EXACT_TOLERANCE = 1e-7  # in seconds, for times that are the frames' own and need only allow for rounding
_SHAPE_TOLERANCE = 0.02
pixel_limit = ContextVar("pixel_limit", default=MAX_PIXELS)  # a server lowers it for its requests


class Strip(NamedTuple):
    """Some rows of a still image, upright and in sRGB."""

    pixels: Image.Image  # RGB, or RGBA if the image has transparency
    top: int
    full_height: int  # of all strips together


class Shortcuts(NamedTuple):
    """What a source may do to be faster."""

    least_size: tuple[int, int] | None = None  # it may shrink a frame, but not below this width and height
    keyframes_only: bool = False  # each time is that of a key frame


class Source(ABC):
    """An opened input. Times are seconds from its first frame."""

    name: str
    width: int
    height: int
    is_image = False
    duration: float | None = 0.0  # when the last frame ends; None for an iterable of unknown length
    holds: tuple[tuple[float, float], ...] = ()  # the start and end of each frame that lasts over HOLD_SECONDS
    path: Path | None = None  # if it was opened by its path
    recorded: datetime | None = None  # the capture date that the file states
    edited: datetime | None = None  # the date of its last edit that the file states
    digest: bytes | None = None  # of its content, if whoever opened it knows
    own_fps: float | None = None  # a Clip's rate, at which it is sampled by default
    tolerance = 0.002  # a frame counts as on screen this early, because Matroska rounds to milliseconds
    warnings: tuple[str, ...] = ()  # the messages of `warn` so far
    _is_quiet = True  # until `issue_warnings`

    @cached_property
    def captured(self) -> datetime | None:
        """The capture date in the file, else in a sidecar, else the date of the last edit. See `dates.py`."""
        return self.recorded or (self.path and sidecar_date(self.path)) or self.edited

    @abstractmethod
    def frames_at(self, times: Iterable[float], shortcuts: Shortcuts | None = None) -> Iterator[Pixels]:
        """The frame on screen at each of these increasing times. Only an input of unknown length may run out early.

        Frames can differ in size. A frame that is shown again may be the same array.
        """

    def strips(self, size: tuple[int, int] | None = None) -> Iterator[Strip]:
        """A still image from top to bottom. Given the (width, height) that it will be shrunk to, it may be smaller."""
        raise NotImplementedError

    def frame_times(self, keyframes_only: bool = False) -> Sequence[float]:
        """When each frame appears, in order. With `keyframes_only`, just those that can be decoded alone."""
        return [0.0]

    def assume_fps(self, fps: float) -> None:  # noqa: B027 (files have their own times)
        """Give frames that came without a rate this one. The first call decides."""

    def warn(self, problem: str) -> None:
        """Keep a warning that names the input, and issue it, once, as a `MediaWarning`."""
        self.add_warnings([f"{self.name}: {problem}"])

    def add_warnings(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self.warnings:
                self.warnings += (message,)
                if not self._is_quiet:
                    warnings.warn(message, MediaWarning, stacklevel=3)

    def issue_warnings(self) -> None:
        """Issue the warnings that were kept while it was being opened, and from now on each new one at once."""
        kept, self.warnings, self._is_quiet = self.warnings, (), False
        self.add_warnings(kept)

    def verify(self) -> None:  # noqa: B027 (most inputs are checked as they are opened)
        """Raise a `MediaError` now if the first frame cannot be read."""


def find_holds(frame_times: ArrayLike, duration: float) -> tuple[tuple[float, float], ...]:
    edges = np.unique(np.append(frame_times, [0, duration]).clip(0, duration))
    return tuple((float(edges[at]), float(edges[at + 1])) for at in np.flatnonzero(np.diff(edges) > HOLD_SECONDS))


def check_size(name: str, width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise MediaError(f"{name}: the picture is empty ({width}x{height} pixels). Check what produced it.")
    if width * height > (limit := pixel_limit.get()):
        raise MediaError(f"{name}: {width}x{height} is over the limit of {limit:,} pixels. Scale it down first.")
    if max(width, height) > MAX_SIDE:
        raise MediaError(f"{name}: {width}x{height} is over the limit of {MAX_SIDE:,} pixels a side. Cut it up first.")


def decoder_options() -> dict[str, str]:
    """Stops FFmpeg from allocating a frame far over the limit in mid-video. The factor allows for FFmpeg's padding."""
    return {"max_pixels": str(2 * max(pixel_limit.get(), 2**20))}


def over_white(pixels: Pixels) -> Pixels:
    if pixels.shape[2] == 3:
        return pixels
    picture, background = Image.fromarray(pixels), Image.new("RGB", pixels.shape[1::-1], "white")
    background.paste(picture, mask=picture)
    return np.asarray(background)


def letterbox(pixels: Pixels, width: int, height: int) -> Pixels:
    """Adds black bars where a frame has another shape than this size, so that resizing does not stretch it."""
    rows, columns = pixels.shape[:2]
    below, beside = max(0, round(columns * height / width) - rows), max(0, round(rows * width / height) - columns)
    if below <= max(1, _SHAPE_TOLERANCE * rows):
        below = 0
    if beside <= max(1, _SHAPE_TOLERANCE * columns):
        beside = 0
    if not (below or beside):
        return pixels
    if (rows + below) * (columns + beside) > 4 * max(rows * columns, width * height):  # a sliver: shrink it first
        return letterbox(scale_to(pixels, max(1, columns // 2), max(1, rows // 2)), width, height)
    return np.pad(over_white(pixels), ((below // 2, below - below // 2), (beside // 2, beside - beside // 2), (0, 0)))


def fit_inside(pixels: Pixels, width: int, height: int) -> Pixels:
    """Scales a frame to exactly this size, with black bars if it has another shape."""
    return scale_to(letterbox(pixels, width, height), width, height)


def scale_to(pixels: Pixels, width: int, height: int) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
