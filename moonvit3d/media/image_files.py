"""Opens and decodes image files with Pillow, which is shown their pixels and none of their metadata.

Each format's class is called directly. `Image.open` would apply Pillow's limit on pixels, which is a global and is
lower than a phone's largest photos. It would also claim MPEG video, and run Ghostscript on PostScript.
"""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, BinaryIO, NamedTuple, cast

from PIL import Image
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.QoiImagePlugin import QoiImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from moonvit3d._utils.checks import require_extra
from moonvit3d.errors import MediaError
from moonvit3d.media.headers.heif import heif_format, read_heif
from moonvit3d.media.headers.jpeg import END_MARKER, has_every_scan, read_jpeg
from moonvit3d.media.headers.metadata import EditedFile, Margins, Metadata, read_at
from moonvit3d.media.headers.png import read_png
from moonvit3d.media.headers.tiff import read_tiff
from moonvit3d.media.source import check_size

_PILLOW_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, LookupError, TypeError, OverflowError)
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")
_NOISE = bytes(range(183, 20, -5))  # its first bit is 1, where libjpeg fills in zeros
_FALSE_SCAN_DATA = _NOISE + b"\xff\xd0" + _NOISE + b"\xff\xd4" + _NOISE  # with restart markers, if one is due


class _TiffFile(TiffImageFile):
    def load_prepare(self) -> None:
        self.im = Image.new(self.mode, self.size, None).im  # Pillow applies its limit only if it has to allocate
        super().load_prepare()

    def load_end(self) -> None:
        """Pillow would read the tags again, for an orientation that is hidden from it."""


class _FreeingDecoder(ImageFile):
    """Pillow keeps the decoder, and its copies of the pixels, for a next frame. A still has none."""

    def load_prepare(self) -> None:
        if not getattr(self, "is_animated", False):
            vars(self).pop("_decoder", None)
        super().load_prepare()


class _WebPFile(_FreeingDecoder, WebPImageFile):
    pass


class _AvifFile(_FreeingDecoder, AvifImageFile):
    pass


class _ShortFirstRead(EditedFile):
    """Pillow applies its limit to a WebP if its first read reaches the canvas size."""

    def read(self, size: int = -1) -> bytes:
        return super().read(min(size, 16) if self.tell() == 0 else size)


def _read_webp(name: str, file: BinaryIO) -> Metadata:
    """The decoder allocates the canvas as it opens. Only the extended header can state one over our limit."""
    if (head := read_at(file, 0, 30))[12:16] == b"VP8X":
        check_size(name, 1 + int.from_bytes(head[24:27], "little"), 1 + int.from_bytes(head[27:], "little"))
    return Metadata()


class _Format(NamedTuple):
    signature: bytes
    open: Callable[[IO[bytes]], Image.Image]
    read_metadata: Callable[[str, BinaryIO], Metadata] = lambda name, file: Metadata()


_FORMATS = {
    "JPEG": _Format(rb"\xff\xd8\xff", JpegImageFile, read_jpeg),
    "PNG": _Format(rb"\x89PNG\r\n\x1a\n", PngImageFile, read_png),
    "GIF": _Format(rb"GIF8[79]a", GifImageFile),
    "WebP": _Format(rb"RIFF....WEBP", _WebPFile, _read_webp),
    "TIFF": _Format(rb"(II|MM)([*+]\0|\0[*+])", _TiffFile, read_tiff),
    "BMP": _Format(rb"BM.{12}.\0\0\0", BmpImageFile),
    "PPM": _Format(rb"P[1-6f]\s", PpmImageFile),
    "JPEG 2000": _Format(rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  \r\n\x87\n", Jpeg2KImageFile),
    "QOI": _Format(rb"qoif", QoiImageFile),
}


@contextmanager
def translating_errors(name: str, problem: str = "the image is truncated or damaged") -> Iterator[None]:
    """For calls into Pillow only: around our own code, it would report a bug as a damaged file."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise MediaError(f"{name}: has more pixels than Pillow decodes in this format. Scale it down.") from error
    except (*_PILLOW_ERRORS, struct.error) as error:
        raise MediaError(f"{name}: {problem} ({error}). Get a whole copy, or save it again as PNG.") from error


def open_image_file(name: str, file: BinaryIO) -> tuple[Image.Image, Metadata] | None:
    """None if the content is no image. No pixels are decoded."""
    head = read_at(file, 0, 32)
    if head.startswith(_JPEG_XL):
        raise MediaError(f"{name}: is JPEG XL, which is not supported. Convert it with `djxl IN.jxl OUT.png`.")
    if head[4:12] == b"ftypcrx ":
        raise MediaError(f"{name}: is a camera RAW file. Export it as JPEG or PNG.")

    if head[4:8] == b"ftyp" and (kind := heif_format(file)):
        image_format = _Format(b"", _AvifFile if kind == "AVIF" else _heic_class(name), read_heif)
    elif kind := next((kind for kind, each in _FORMATS.items() if re.match(each.signature, head, re.DOTALL)), None):
        image_format = _FORMATS[kind]
    else:
        return None

    metadata = image_format.read_metadata(name, file)
    view = (_ShortFirstRead if kind == "WebP" else EditedFile)(file, metadata.edits)
    file.seek(0)
    with translating_errors(name, f"this {kind} cannot be read: it is truncated, damaged or of an unusual kind"):
        image = image_format.open(cast(BinaryIO, view) if metadata.edits or kind == "WebP" else file)

    if kind == "HEIC":
        metadata.margins, metadata.pictures = Margins(), getattr(image, "n_frames", 1)  # libheif crops
    return image, metadata


def _heic_class(name: str) -> Any:
    require_extra("heif", f"{name}: reading HEIC", MediaError)
    from pillow_heif import HeifImageFile

    return HeifImageFile


def decode(name: str, image: Image.Image) -> Image.Image:
    """The image with its pixels loaded."""
    has_scan = bool(getattr(image, "tile", None))
    try:
        with translating_errors(name):
            image.load()
    except MediaError:
        if isinstance(image, JpegImageFile) and has_scan and (whole := _decode_without_end_marker(name, image)):
            return whole
        raise
    return image


def _decode_without_end_marker(name: str, image: JpegImageFile) -> Image.Image | None:
    """None if pixels are missing too.

    libjpeg fills in missing pixels silently once it meets an end marker. So the JPEG is decoded twice, once with
    noise before the marker: if no pixel changes, the decoder had all that it needed.
    """
    if image.fp is None:
        return None
    with translating_errors(name):
        image.fp.seek(0)
        data = image.fp.read().removesuffix(b"\xff")
    if data.endswith(bytes(64)):  # space that a download reserved
        data = data.rstrip(b"\0")
    if not has_every_scan(data, image.layers):
        return None

    def decode_with(ending: bytes) -> Image.Image:
        with translating_errors(name):
            copy = JpegImageFile(io.BytesIO(data + ending))
            copy.im = image.im  # decodes into the memory of the first attempt
            copy.load()
        return copy

    with_noise = _checksum(decode_with(_FALSE_SCAN_DATA + END_MARKER))
    whole = decode_with(END_MARKER)
    return whole if _checksum(whole) == with_noise else None


def _checksum(image: Image.Image) -> int:
    checksum = 0
    for top in range(0, image.height, 16):
        checksum = zlib.crc32(image.crop((0, top, image.width, top + 16)).tobytes(), checksum)
    return checksum
