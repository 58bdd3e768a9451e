"""Still and animated images, through Pillow."""

import io
import struct
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from moonvit3d._utils.extras import require_extra
from moonvit3d.errors import MediaError
from moonvit3d.media.source import MAX_PIXELS, Pixels, Source, check_size

# Not every format that Pillow has: it would claim MPEG video, and run Ghostscript on PostScript.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "TIFF", "BMP", "PPM", "JPEG2000", "QOI")
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # an MPO or TIFF with several pictures is no video
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_pillow_limit_lock = threading.Lock()


@contextmanager
def _translating_errors(name: str) -> Iterator[None]:
    try:
        yield
    except MediaError:
        raise
    except Image.DecompressionBombError as error:
        raise MediaError(f"{name}: is over the limit on pixels ({MAX_PIXELS:,}). Scale it down first.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, LookupError, TypeError, struct.error) as error:
        raise MediaError(f"{name}: the image is truncated or damaged ({error}). Get a whole copy.") from error


def _open(file: BinaryIO, formats: Sequence[str]) -> Image.Image | None:
    # Pillow's limit is a global, and lower than a phone's largest photos. Ours stands in while the header is read.
    with _pillow_limit_lock:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            return Image.open(file, formats=tuple(formats))
        except UnidentifiedImageError:
            return None
        finally:
            Image.MAX_IMAGE_PIXELS = usual


def open_image(name: str, file: BinaryIO, head: bytes) -> Source | None:
    """None if the content is no image."""
    with _translating_errors(name):
        image = _open(file, _FORMATS)
        if image is None and head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS:
            require_extra("heif", f"{name}: reading HEIC", MediaError)
            import pillow_heif

            pillow_heif.register_heif_opener()
            if (image := _open(file, ["HEIF"])) is None:
                raise OSError("its HEIF header cannot be read")
        if image is None:
            return None
        check_size(name, *image.size)
        if image.format == "TIFF" and image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1:
            raise MediaError(f"{name}: begins with a thumbnail, as camera RAW files do. Export it as JPEG or PNG.")
        if _is_animation(image):
            return AnimationSource(name, image)
        return ImageSource(name, to_srgb(name, image))


def peek_still_size(path: str) -> tuple[int, int] | None:
    """The stored width and height, from the header alone. None unless the file is a still image."""
    with Path(path).open("rb") as file, _translating_errors(path):
        image = _open(file, _FORMATS)
        return None if image is None or _is_animation(image) else image.size


def _is_animation(image: Image.Image) -> bool:
    return image.format in _ANIMATED and getattr(image, "is_animated", False)


def to_srgb(name: str, image: Image.Image) -> Pixels:
    """Upright, 8-bit sRGB, with a fourth channel if the image has transparency."""
    check_size(name, *image.size)
    with _translating_errors(name):
        if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
            raise MediaError(f"{name}: the PIL image was closed before it was read. Pass its path, or call load().")
        if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):  # Pillow widens 16-bit PGM
            raise MediaError(f"{name}: has 32-bit pixels, whose range is unknown. Convert it to 8 or 16 bits.")
        profile = image.info.get("icc_profile")
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
            image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
        rgba = image.convert("RGBA") if image.has_transparency_data else None
        colour = image.getchannel(0) if image.mode == "LA" else image if image.mode in ("L", "CMYK") else None
        rgb = _apply_profile(colour or (rgba or image).convert("RGB"), profile)
        if rgba:
            rgb.putalpha(rgba.getchannel("A"))
        return np.asarray(rgb)


def _apply_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        try:
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        except ImageCms.PyCMSError:
            pass  # viewers, too, show a picture as sRGB if its profile is broken or meant for other channels
        else:
            assert converted is not None
            return converted
    return image.convert("RGB")


class ImageSource(Source):
    is_image = True

    def __init__(self, name: str, pixels: Pixels) -> None:
        self.name, self._pixels = name, pixels
        self.height, self.width = pixels.shape[:2]

    def frames_at(self, times: Iterable[float], tolerance: float) -> Iterator[Pixels]:
        return (self._pixels for _ in times)


class AnimationSource(Source):
    def __init__(self, name: str, image: Image.Image) -> None:
        self.name, self._image = name, image
        self._first = int(image.info.get("default_image", False))  # a PNG's poster is not part of its animation
        self._times: list[float] = []
        milliseconds = 0.0
        for index in range(self._first, getattr(image, "n_frames", 1)):
            image.seek(index)
            image.load()  # WebP gives a frame's duration only once it is decoded
            self._times.append(milliseconds / 1000)
            delay = image.info.get("duration") or 0
            milliseconds += delay if delay > 10 else 100  # as browsers play them
        self.duration = milliseconds / 1000
        self.height, self.width = self._pixels(0).shape[:2]

    def frame_times(self) -> Sequence[float]:
        return self._times

    def frames_at(self, times: Iterable[float], tolerance: float) -> Iterator[Pixels]:
        return (self._pixels(bisect_right(self._times, seconds + tolerance) - 1) for seconds in times)

    def _pixels(self, frame: int) -> Pixels:
        with _translating_errors(self.name):
            if self._first + frame < self._image.tell():
                self._image.seek(0)
            self._image.seek(self._first + frame)
        return to_srgb(self.name, self._image)
