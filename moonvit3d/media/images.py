"""Still and animated images, through Pillow."""

import io
import struct
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import BinaryIO

from PIL import ExifTags, Image, UnidentifiedImageError

from moonvit3d._utils.extras import require_extra
from moonvit3d.errors import MediaError
from moonvit3d.media.picture import Picture, check_mode, upright_size
from moonvit3d.media.source import MAX_PIXELS, Pixels, Source, check_size

# Not every format that Pillow has: it would claim MPEG video, and run Ghostscript on PostScript.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "TIFF", "BMP", "PPM", "JPEG2000", "QOI")
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # an MPO or TIFF with several pictures is no video
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_pillow_limit_lock = threading.Lock()


@contextmanager
def _translating_errors(name: str) -> Iterator[None]:
    """For calls into Pillow only: around our own code, it would report a bug as a damaged file."""
    try:
        yield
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
    """None if the content is no image. Of a still image, only the header is read."""
    with _translating_errors(name):
        image = _open(file, _FORMATS)
    if image is None and head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS:
        require_extra("heif", f"{name}: reading HEIC", MediaError)
        import pillow_heif

        pillow_heif.register_heif_opener()
        with _translating_errors(name):
            if (image := _open(file, ["HEIF"])) is None:
                raise OSError("its HEIF header cannot be read")
    if image is None:
        return None
    check_size(name, *image.size)
    with _translating_errors(name):
        is_thumbnail = image.format == "TIFF" and image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
        is_animation = image.format in _ANIMATED and getattr(image, "is_animated", False)
    if is_thumbnail:
        raise MediaError(f"{name}: begins with a thumbnail, as camera RAW files do. Export it as JPEG or PNG.")
    return AnimationSource(name, image) if is_animation else ImageSource(name, image)


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied, without decoding the image."""
    if image.format == "TIFF":  # Pillow applies it
        return 1
    if image.format == "PNG" and not getattr(image, "is_animated", False) and (file := getattr(image, "fp", None)):
        image.info.update(_trailing_png_exif(file))
    return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))  # PNG's override would decode


def _trailing_png_exif(file: BinaryIO) -> dict[str, bytes]:
    """Some writers put the eXIf chunk after the pixels, where Pillow finds it only by decoding them."""
    file.seek(8)
    while len(header := file.read(8)) == 8 and header[4:] != b"IEND":
        length = int.from_bytes(header[:4])
        if header[4:] == b"eXIf":
            return {"exif": file.read(min(length, 2**20))}
        file.seek(length + 4, io.SEEK_CUR)
    return {}


class ImageSource(Source):
    """A still image. It is decoded when its pixels are first asked for."""

    is_image = True

    def __init__(self, name: str, image: Image.Image) -> None:
        check_size(name, *image.size)
        check_mode(name, image)
        if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
            raise MediaError(f"{name}: the PIL image was closed before it was read. Pass its path, or call load().")
        self.name, self._image = name, image
        with _translating_errors(name):
            self._orientation = _orientation(image)
        self.width, self.height = upright_size(image.size, self._orientation)

    @cached_property
    def picture(self) -> Picture:
        with _translating_errors(self.name):
            self._image.load()
        return Picture(self._image, self._orientation)

    def verify(self) -> None:
        _ = self.picture

    def frames_at(self, times: Iterable[float], tolerance: float) -> Iterator[Pixels]:
        return (self.picture.to_array() for _ in times)


class AnimationSource(Source):
    def __init__(self, name: str, image: Image.Image) -> None:
        self.name, self._image = name, image
        self._first = int(image.info.get("default_image", False))  # a PNG's poster is not part of its animation
        self._times: list[float] = []
        milliseconds = 0.0
        with _translating_errors(name):
            count = getattr(image, "n_frames", 1)
        for index in range(self._first, count):
            with _translating_errors(name):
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
        return ImageSource(self.name, self._image).picture.to_array()
