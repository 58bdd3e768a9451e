"""Still and animated images."""

import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

from PIL import Image

from moonvit3d.errors import MediaError
from moonvit3d.media.colour import ColourTags
from moonvit3d.media.files import translating_os_errors
from moonvit3d.media.headers.heif import read_heif
from moonvit3d.media.headers.metadata import Metadata
from moonvit3d.media.headers.png import EXIF_KEYWORD, XMP_KEYWORD, exif_from_text, read_png
from moonvit3d.media.headers.tiff import read_orientation
from moonvit3d.media.image_files import decode, open_image_file, translating_errors
from moonvit3d.media.picture import Picture, check_mode, shown_size
from moonvit3d.media.source import Pixels, Source, Strip, check_size, scale_to

_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # a HEIC or TIFF with several pictures is no video
_KEPT_TAGS = "moonvit3d_colour_tags"  # a key of `Image.info`


def open_image(name: str, file: BinaryIO) -> Source | None:
    """None if the content is no image. A still image is not decoded yet. Raises `JoinedJpegs` for raw MJPEG."""
    if (opened := open_image_file(name, file)) is None:
        return None
    image, metadata = opened
    check_size(name, *image.size)

    with translating_errors(name):
        is_animation = image.format in _ANIMATED and getattr(image, "is_animated", False)
    return AnimationSource(name, image, metadata) if is_animation else ImageSource(name, image, metadata)


def _with_info(metadata: Metadata, image: Image.Image) -> Metadata:
    """Completed from what Pillow has read."""

    def text(key: str) -> bytes:
        value = image.info.get(key)
        return value.encode(errors="ignore") if isinstance(value, str) else value if isinstance(value, bytes) else b""

    orientation = metadata.orientation
    if orientation is None and image.format != "TIFF":  # Pillow rotates a TIFF whose tags it has seen
        exif = text("exif") or exif_from_text(text(EXIF_KEYWORD))
        orientation = read_orientation(exif, text(XMP_KEYWORD) or text("xmp"))
    return replace(metadata, orientation=orientation, icc_profile=metadata.icc_profile or text("icc_profile"))


def _pil_metadata(name: str, image: Image.Image) -> Metadata:
    """Of an image that the caller opened: what Pillow leaves out, or would find only by decoding."""
    metadata = Metadata()
    file: Any = getattr(image, "fp", None)
    if getattr(image, "tile", None) and (file is None or getattr(file, "closed", False)):
        raise MediaError(f"{name}: the PIL image was closed before it was read. Pass its path, or call load().")

    is_unread_still = getattr(image, "tile", None) and not getattr(image, "is_animated", False)
    if is_unread_still and image.format in ("PNG", "AVIF"):
        header = (read_png if image.format == "PNG" else read_heif)(name, file)
        metadata.orientation = header.orientation
        if header.colour_tags and header.colour_tags.needs_conversion:
            image.info[_KEPT_TAGS] = header.colour_tags  # decoding closes the file, and the image may come again

    if nclx := image.info.get("nclx_profile"):  # from pillow-heif
        peak_nits = image.info.get("content_light_level", {}).get("max_content_light_level", 0)
        metadata.colour_tags = ColourTags(nclx["color_primaries"], nclx["transfer_characteristics"], peak_nits)
    else:
        metadata.colour_tags = image.info.get(_KEPT_TAGS)
    return metadata


class ImageSource(Source):
    """A still image. It is decoded when its pixels are first asked for."""

    is_image = True

    def __init__(self, name: str, image: Image.Image, metadata: Metadata | None = None) -> None:
        check_size(name, *image.size)
        check_mode(name, image)
        self.name, self._image = name, image
        # One PIL image may be passed twice, and so reach two threads, while its pixels are still in its file.
        self._lock = vars(image).setdefault("_moonvit3d_lock", threading.Lock())
        with self._lock:
            self._metadata = _with_info(metadata or _pil_metadata(name, image), image)
        self._picture: Picture | None = None
        self.width, self.height = shown_size(image.size, self._metadata)
        self._warn_of_others(self._metadata.pictures)

    @property
    def picture(self) -> Picture:
        with self._lock:  # in Python 3.11, `cached_property` holds one lock for all instances
            if self._picture is None:
                self._picture = Picture(decode(self.name, self._image), self._metadata)
                if self._metadata.count_after_decoding:
                    with translating_os_errors(self.name):
                        self._warn_of_others(self._metadata.count_after_decoding())
            return self._picture

    def strips(self, size: tuple[int, int] | None = None) -> Iterator[Strip]:
        return self.picture.strips()

    def verify(self) -> None:
        _ = self.picture

    def frames_at(self, times: Iterable[float], tolerance: float) -> Iterator[Pixels]:
        return (self.picture.to_array() for _ in times)

    def _warn_of_others(self, count: int) -> None:
        if count > 1:
            unit = "pages" if self._image.format == "TIFF" else "pictures"
            self.warn(f"only the first of {count} {unit} is read. Save the others as files of their own.")


class AnimationSource(Source):
    def __init__(self, name: str, image: Image.Image, metadata: Metadata) -> None:
        self.name, self._image, self._metadata = name, image, _with_info(metadata, image)
        self._first = int(image.info.get("default_image", False))  # a PNG's poster is not part of its animation
        with translating_errors(name):
            count = getattr(image, "n_frames", 1)

        self._times: list[float] = []
        milliseconds = 0.0
        for index in range(self._first, count):
            self._load(index)  # WebP and AVIF give a frame's duration only once it is decoded
            self._times.append(milliseconds / 1000)
            delay = image.info.get("duration") or 0
            milliseconds += delay if delay > 10 else 100  # as browsers play them

        self.duration = milliseconds / 1000
        self.width, self.height = shown_size(image.size, self._metadata)

    def frame_times(self) -> Sequence[float]:
        return self._times

    def frames_at(self, times: Iterable[float], tolerance: float) -> Iterator[Pixels]:
        for seconds in times:
            self._load(self._first + bisect_right(self._times, seconds + tolerance) - 1)
            yield scale_to(Picture(self._image, self._metadata).to_array(), self.width, self.height)

    def _load(self, index: int) -> None:
        with translating_errors(self.name):
            if index < self._image.tell():
                self._image.seek(0)
            self._image.seek(index)
        check_size(self.name, *self._image.size)  # a GIF's frame can enlarge the canvas

        with translating_errors(self.name):
            self._image.load()
