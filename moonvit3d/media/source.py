"""What every kind of input has in common, and the limits on all of them."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from moonvit3d.errors import MediaError, MediaWarning
from moonvit3d.media.sidecars import sidecar_date

Pixels = NDArray[np.uint8]  # (H, W, 3), or (H, W, 4) until the transparency has been blended away

DEFAULT_FPS = 2.0  # where there is no model to set the rate
MAX_PIXELS = 2**28  # above a 200-megapixel phone photo
MAX_SIDE = 1_000_000  # resizing takes memory for each row and column
MAX_SAMPLES = 2_000_000  # 11 days at 2 frames per second
HOLD_SECONDS = 45  # a frame that lasts longer is sampled once, as at a frame a minute
_SHAPE_TOLERANCE = 0.02
pixel_limit = ContextVar("pixel_limit", default=MAX_PIXELS)  # a server lowers it for its requests


class Strip(NamedTuple):
    """Some rows of a still image, upright and in sRGB."""

    pixels: Image.Image  # RGB, or RGBA if the image has transparency
    top: int
    full_height: int  # of all strips together


class Shortcuts(NamedTuple):
    """What a source may do to be faster."""

    least_size: tuple[int, int] | None = None  # it may shrink a frame, as long as both width and height reach this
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
    recorded: datetime | None = None  # as the file itself says
    edited: datetime | None = None  # the same for its last change
    digest: bytes | None = None  # of its content, if whoever opened it knows
    own_fps: float | None = None  # set where every frame is used by default
    tolerance = 0.002  # a frame counts as on screen this early, because Matroska rounds to milliseconds
    warnings: tuple[str, ...] = ()  # the messages of `warn` so far
    _is_quiet = True  # until `issue_warnings`

    @property
    def captured(self) -> datetime | None:
        """When it was recorded: by the file, else by a sidecar, else the last edit that the file notes.

        It has the camera's offset where that is known, and is naive where only the camera's clock is.
        """
        return self.recorded or (self.path and sidecar_date(self.path)) or self.edited

    @abstractmethod
    def frames_at(
        self, times: Iterable[float], tolerance: float, shortcuts: Shortcuts | None = None
    ) -> Iterator[Pixels]:
        """The frame on screen at each of these rising times. Only an input of unknown length may run out first.

        Where a video changes its size, so do its frames. A frame that is shown again may be the same array.
        """

    def strips(self, size: tuple[int, int] | None = None) -> Iterator[Strip]:
        """A still image from top to bottom. Told the (width, height) that it will be shrunk to, it may come smaller."""
        raise NotImplementedError

    def frame_times(self) -> Sequence[float]:
        """When each frame appears, in order."""
        return [0.0]

    def keyframe_times(self) -> Sequence[float]:
        """The same, for the frames that can be decoded alone."""
        return self.frame_times()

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
        """Those that were kept while it was opened, and from now on each as it comes."""
        kept, self.warnings, self._is_quiet = self.warnings, (), False
        self.add_warnings(kept)

    def verify(self) -> None:  # noqa: B027 (most inputs are checked as they are opened)
        """Raise now what would stop the first frame from being read."""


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
    """Keeps FFmpeg from a frame far over the limit, which can come in the middle of a video. It counts its padding."""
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


def scale_to(pixels: Pixels, width: int, height: int) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
