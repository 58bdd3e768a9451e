"""Opens an input of any kind, which it recognises by type and content, and reads its frames."""

import io
import os
import re
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from moonvit3d._utils.checks import require_choice
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d.errors import MediaError
from moonvit3d.media.clip import Clip, ClipSource, array_pixels
from moonvit3d.media.decord_video import DecordSource, is_video_reader, open_with_decord
from moonvit3d.media.files import open_path, translating_os_errors
from moonvit3d.media.headers.images import JoinedJpegs
from moonvit3d.media.image import ImageSource, open_image
from moonvit3d.media.schedule import make_schedule, sample_frames
from moonvit3d.media.source import DEFAULT_FPS, Pixels, Source, over_white
from moonvit3d.media.workers import IsolatedSource, is_isolated
from moonvit3d.sampling import Sampling, sampling_or_default

if TYPE_CHECKING:
    from torch import Tensor


class VideoReader(Protocol):
    """Stands for `decord.VideoReader` in annotations."""

    def get_batch(self, indices: list[int]) -> Any: ...


# An array or tensor is an image, or with four axes a `Clip`. A `Source` is open already, and is not probed again.
Media: TypeAlias = (
    "StrPath | bytes | bytearray | memoryview | BinaryIO | Image.Image | NDArray[Any] | Tensor | Clip"
    " | VideoReader | Source"
)
DECODERS = ("pyav", "decord")
_PLAYLIST = re.compile(rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat|(<\?xml[^>]*>\s*)?<MPD)")


@dataclass(frozen=True, eq=False)
class Frame:
    pixels: Pixels  # uint8 (H, W, 3)
    seconds: float

    def __repr__(self) -> str:
        return f"Frame(pixels={self.pixels.shape}, seconds={self.seconds:g})"


def read_frames(
    media: Media, sampling: Sampling | None = None, *, decoder: str = "pyav"
) -> Generator[Frame, None, None]:
    """Lazily yield the sampled frames, upright and in sRGB, at their own size.

    Args:
        media: An image or a video.
        sampling: Only the options that choose times apply. The default is 2 frames per second. A frame that
            stays on screen for over 45 s comes once.
        decoder: "pyav" or "decord".

    Yields:
        Frames with `.pixels`, uint8 (H, W, 3), and `.seconds`.

    Raises:
        MediaError: The input cannot be read, or is over a limit.
    """
    with open_media(media, decoder) as source:
        schedule = make_schedule(source, sampling_or_default(sampling), DEFAULT_FPS)
        for sample, pixels in sample_frames(source, schedule):
            # The caller owns the array. A video's frame may be shown again, so it is copied.
            shown = over_white(pixels)
            owned = np.require(shown, requirements=["C", "W"]) if source.is_image else shown.copy()
            yield Frame(owned, schedule.seconds(sample))


@contextmanager
def open_media(media: Media, decoder: str = "pyav", *, quiet: bool = False) -> Iterator[Source]:
    """Probe an input. Its file stays open until the block ends.

    With `quiet`, no `MediaWarning` is issued for it, on any thread. `Source.warnings` still has the messages.
    """
    require_choice("decoder", decoder, DECODERS)
    if isinstance(media, Source):
        yield media
        return
    with ExitStack() as stack:
        source = _open(media, decoder, stack)
        if isinstance(media, str | os.PathLike):
            source.path = expand_home(source.name)
        if not quiet:
            source.issue_warnings()
        yield source


def _open(media: Any, decoder: str, stack: ExitStack) -> Source:
    if isinstance(media, Clip):
        return ClipSource(media)
    if isinstance(media, Image.Image):
        return ImageSource(getattr(media, "filename", None) or "PIL image", media)
    if hasattr(media, "shape") and not isinstance(media, memoryview):
        if len(media.shape) == 4:
            return ClipSource(Clip(media))
        return ImageSource("array", Image.fromarray(array_pixels("array", media)))
    if is_video_reader(media):
        return DecordSource("VideoReader", media)

    name, file = _as_file(media, stack)
    opener = partial(_open_content, decoder=decoder)
    with translating_os_errors(name):
        if is_isolated.get():
            return stack.enter_context(closing(IsolatedSource(name, file, opener)))
        return opener(name, file)


def can_reopen(media: Media) -> bool:
    """False for a pipe and for a Clip of unknown length, which can be read only once."""
    if isinstance(media, Clip):
        return hasattr(media.frames, "__len__") and not isinstance(media.frames, Iterator)
    return not hasattr(media, "read") or (hasattr(media, "seekable") and media.seekable())


def _as_file(media: Any, stack: ExitStack) -> tuple[str, BinaryIO]:
    if isinstance(media, str | os.PathLike):
        return os.fsdecode(media), stack.enter_context(open_path(os.fsdecode(media)))
    if isinstance(media, bytes | bytearray | memoryview):
        return "bytes", io.BytesIO(media)
    if isinstance(media, io.TextIOBase):
        raise MediaError(f"{getattr(media, 'name', 'file')}: is open as text. Open it with mode 'rb'.")
    if isinstance(media, list | tuple):
        raise MediaError(f"This {type(media).__name__} is not an image or a video. For frames, pass Clip(frames).")
    if not hasattr(media, "read"):
        raise MediaError(
            f"This {type(media).__name__} is not an image or a video. "
            "Pass a path, bytes, a binary file, a PIL image, an array, a tensor or Clip(frames)."
        )
    name = str(getattr(media, "name", "file"))
    if can_reopen(media):
        return name, media
    copy: Any = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (containers must be read out of order)
    shutil.copyfileobj(media, copy)
    return name, copy


def _open_content(name: str, file: BinaryIO, decoder: str) -> Source:
    file.seek(0)
    head = file.read(256)
    if not head:
        raise MediaError(f"{name}: is empty (0 bytes). Get a whole copy.")
    if _PLAYLIST.match(head):
        raise MediaError(f"{name}: is a playlist, and only the file given is read. Join its parts into one file.")

    video_format = None
    try:
        if image := open_image(name, file):
            return image
    except JoinedJpegs:
        video_format = "mjpeg"  # FFmpeg would take a short one for an image

    from moonvit3d.media.video import VideoSource  # only video files need av

    video = VideoSource(name, file, video_format)
    return open_with_decord(video, file) if decoder == "decord" else video
