"""Still and animated images, decoded by Pillow.

Each format's class is called directly. `Image.open` would apply Pillow's limit on pixels, which is a global and is
lower than a phone's largest photos. It would also claim MPEG video, and run Ghostscript on PostScript.
"""

import io
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageChops
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.QoiImagePlugin import QoiImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from moonvit3d._utils.checks import require_extra
from moonvit3d.errors import MediaError
from moonvit3d.media.colour import ColourTags
from moonvit3d.media.headers import images as headers
from moonvit3d.media.headers.boxes import Margins, read_at
from moonvit3d.media.headers.exif import Directory, exif_from_text, read_exif
from moonvit3d.media.headers.images import MAX_FRAMES, CameraRaw, Header
from moonvit3d.media.picture import Picture, shown_size, translating_errors, upright
from moonvit3d.media.source import MAX_PIXELS, Pixels, Shortcuts, Source, Strip, check_size, find_holds, scale_to

# Each frame of an animation costs a pass over its whole canvas, however few bytes it takes.
MAX_CANVAS_PIXELS = 2**25  # 8K video
MAX_ANIMATION_PIXELS = 2**34  # 8,285 frames of 1080p

_DRAFT_MARGIN = 2  # a JPEG is decoded at no less than this many times the size that it is shrunk to
_PREVIEW_SIDE = 1024  # a RAW file's preview is used if its long side reaches this, or half of the sensor's
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # a HEIC or TIFF with several pictures is no video
_KEPT_TAGS = "moonvit3d_colour_tags"  # a key of `Image.info`
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")
_CAMERA_RAW = re.compile(  # CR2, CR3, CRW, IIQ, ORF, RW2, RAF, MRW and X3F. `read_tiff` recognises the others
    rb"II\*\0\x10\0\0\0CR\x02|....ftypcrx |II....HEAPCCDR|II\*\0....IIII.waR|IIR[OS]|MMOR|IIU\0|FUJIFILM|\0MRM|FOVb",
    re.DOTALL,
)
_pillow_limit_lock = threading.Lock()


def _open_webp(file: BinaryIO) -> Image.Image:
    """Pillow's WebP class checks Pillow's limit itself, so we raise that limit while it opens a larger picture."""
    with suppress(Image.DecompressionBombError):
        return WebPImageFile(file)
    with _pillow_limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            file.seek(0)
            return WebPImageFile(file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _open_heic(file: BinaryIO) -> Image.Image:
    from pillow_heif import HeifImageFile

    return HeifImageFile(file)  # type: ignore[no-untyped-call]


class _Format(NamedTuple):
    signature: bytes | None
    open: Callable[[BinaryIO], Image.Image]
    read_header: Callable[[str, BinaryIO], Header] = lambda name, file: Header()


_FORMATS = {
    "JPEG": _Format(rb"\xff\xd8\xff", JpegImageFile, headers.read_jpeg),
    "PNG": _Format(rb"\x89PNG\r\n\x1a\n", PngImageFile, headers.read_png),
    "GIF": _Format(rb"GIF8[79]a", GifImageFile, headers.read_gif),
    "WebP": _Format(rb"RIFF....WEBP", _open_webp, headers.read_webp),
    "TIFF": _Format(rb"(II|MM)([*+]\0|\0[*+])", TiffImageFile, headers.read_tiff),
    "BMP": _Format(rb"BM.{12}.\0\0\0", BmpImageFile),
    "PPM": _Format(rb"P[1-6f]\s", PpmImageFile),
    "JPEG 2000": _Format(rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  \r\n\x87\n", Jpeg2KImageFile),
    "QOI": _Format(rb"qoif", QoiImageFile),
    "AVIF": _Format(None, AvifImageFile, headers.read_heif),
    "HEIC": _Format(None, _open_heic, headers.read_heif),
}


def open_image(name: str, file: BinaryIO) -> Source | None:
    """None if the content is no image. No pixels are decoded yet. Raises `JoinedJpegs` for raw MJPEG."""
    head = read_at(file, 0, 32)
    if head.startswith(_JPEG_XL):
        raise MediaError(f"{name}: is JPEG XL, which is not supported. Convert it with `djxl IN.jxl OUT.png`.")
    if _CAMERA_RAW.match(head):
        return _open_raw(name, file)

    kinds = (kind for kind, each in _FORMATS.items() if each.signature and re.match(each.signature, head, re.DOTALL))
    if not (kind := headers.heif_format(file) if head[4:8] == b"ftyp" else next(kinds, None)):
        return None
    try:
        image, header = _open_as(kind, name, file)
    except CameraRaw:
        return _open_raw(name, file)

    with translating_errors(name):
        is_animation = image.format in _ANIMATED and getattr(image, "is_animated", False)
    return AnimationSource(name, image, header) if is_animation else ImageSource(name, image, header)


def _open_as(kind: str, name: str, file: BinaryIO) -> tuple[Image.Image, Header]:
    if kind == "HEIC":
        require_extra("heif", f"{name}: reading HEIC", MediaError)
    header = _FORMATS[kind].read_header(name, file)

    file.seek(0)
    with translating_errors(name, f"this {kind} cannot be read: it is truncated, damaged or of an unusual kind"):
        image = _FORMATS[kind].open(file if header.content is None else io.BytesIO(header.content))
    check_size(name, *image.size)

    if kind == "HEIC":
        header.margins, header.pictures = Margins(), getattr(image, "n_frames", 1)  # libheif crops
    return image, header


def _open_raw(name: str, file: BinaryIO) -> Source:
    """Uses the camera's embedded preview if that is large enough, and otherwise develops the sensor's data."""
    require_extra("raw", f"{name}: reading camera RAW", MediaError)
    import rawpy

    data = headers.read_content(name, file)
    problem = "it is camera RAW, or begins with a thumbnail as those do, and LibRaw cannot read it"
    with translating_errors(name, problem, "Export it as JPEG or PNG."):
        with rawpy.imread(io.BytesIO(data)) as raw:
            sizes, image, header = raw.sizes, None, Header()
            check_size(name, sizes.raw_width, sizes.raw_height)
            # rawpy raises NotImplementedError for a preview in H.265 or JPEG XL.
            with suppress(rawpy.LibRawError, NotImplementedError, MediaError, headers.JoinedJpegs):
                preview = raw.extract_thumb().data
                if isinstance(preview, bytes):
                    image, header = _open_as("JPEG", name, io.BytesIO(preview))
                else:
                    image = Image.fromarray(preview)

        tags = data.partition(b"CMT2")[2] if data[4:8] == b"ftyp" else data  # CR3 keeps its EXIF in that box
        exif = Directory(io.BytesIO(tags)).exif().completed_from(header.exif)
        if image is None or max(image.size) < min(_PREVIEW_SIDE, max(sizes.width, sizes.height) // 2):
            with rawpy.imread(io.BytesIO(data)) as raw:  # anew, since LibRaw closes a file after a fatal error
                pixels = raw.postprocess(use_camera_wb=True, gamma=(2.4, 12.92), user_flip=0)  # sRGB's curve
            image, header = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels), Header()
            exif = exif._replace(is_adobe_rgb=False)

    orientation = (1, 2, 4, 3, 5, 8, 6, 7)[sizes.flip & 7]  # from LibRaw's numbering
    return ImageSource(name, image, replace(header, exif=exif._replace(orientation=orientation), pictures=1))


def _with_info(header: Header, image: Image.Image) -> Header:
    """Fills in what the header lacks from the metadata that Pillow has read."""

    def text(key: str) -> bytes:
        value = image.info.get(key)
        return value.encode(errors="ignore") if isinstance(value, str) else value if isinstance(value, bytes) else b""

    stated = text("exif") or exif_from_text(text(headers.EXIF_KEYWORD))
    exif = read_exif(stated, text(headers.XMP_KEYWORD) or text("xmp"))
    if image.format == "TIFF":  # Pillow rotates a TIFF whose tags it has seen
        exif = exif._replace(orientation=None)
    exif = header.exif.completed_from(exif)
    return replace(header, exif=exif, icc_profile=header.icc_profile or text("icc_profile"))


def _pil_header(name: str, image: Image.Image) -> Header:
    """For an image that the caller opened, reads the metadata that Pillow leaves out or finds only by decoding."""
    header = Header()
    file: Any = getattr(image, "fp", None)
    if getattr(image, "tile", None) and (file is None or getattr(file, "closed", False)):
        raise MediaError(f"{name}: the PIL image was closed before it was read. Pass its path, or call load().")

    if image.format in ("PNG", "AVIF") and getattr(image, "tile", None) and not getattr(image, "is_animated", False):
        stored = _FORMATS[image.format].read_header(name, file)
        header.exif = stored.exif
        if stored.colour_tags and stored.colour_tags.needs_conversion:
            image.info[_KEPT_TAGS] = stored.colour_tags  # decoding closes the file, and the image may come again

    if nclx := image.info.get("nclx_profile"):  # from pillow-heif
        peak_nits = image.info.get("content_light_level", {}).get("max_content_light_level", 0)
        header.colour_tags = ColourTags(nclx["color_primaries"], nclx["transfer_characteristics"], peak_nits)
    else:
        header.colour_tags = image.info.get(_KEPT_TAGS)
    return header


class ImageSource(Source):
    """A still image. It is decoded when its pixels are first asked for."""

    is_image = True

    def __init__(self, name: str, image: Image.Image, header: Header | None = None) -> None:
        check_size(name, *image.size)
        if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):  # Pillow widens 16-bit PGM
            raise MediaError(f"{name}: has 32-bit pixels, whose range is unknown. Convert it to 8 or 16 bits.")
        self.name, self._image = name, image
        # One PIL image may be passed twice, and so reach two threads, while its pixels are still in its file.
        self._lock = vars(image).setdefault("_moonvit3d_lock", threading.Lock())
        with self._lock:
            self._header = _with_info(header or _pil_header(name, image), image)
        self._picture: Picture | None = None
        self.width, self.height = shown_size(image.size, self._header)
        self.recorded, self.edited = self._header.exif.captured, self._header.exif.edited

        if (count := self._header.pictures) > 1:
            unit = "pages" if image.format == "TIFF" else "pictures"
            self.warn(f"only the first of {count} {unit} is read. Save the others as files of their own.")

    @property
    def picture(self) -> Picture:
        with self._lock:  # in Python 3.11, `cached_property` holds one lock for all instances
            if self._picture is None:
                if self._image.format == "TIFF" and self._header.content:
                    with translating_errors(self.name):  # Pillow applies its limit only if it has to allocate
                        self._image.im = Image.new(self._image.mode, self._image.size, None).im
                elif isinstance(self._image, JpegImageFile) and self._header.content:
                    _allocate(self._image)
                self._picture = Picture(self.name, _decode(self.name, self._image), self._header)
            return self._picture

    def strips(self, size: tuple[int, int] | None = None) -> Iterator[Strip]:
        if not (size and self._image.format == "JPEG" and self._header.content):
            return self.picture.strips()
        width, height = upright(size, self._header)
        reduced = JpegImageFile(io.BytesIO(self._header.content))  # anew, so that no earlier call changes the result
        reduced.draft(None, (_DRAFT_MARGIN * width, _DRAFT_MARGIN * height))
        return Picture(self.name, _decode(self.name, reduced), self._header).strips()

    def verify(self) -> None:
        _ = self.picture

    def frames_at(self, times: Iterable[float], shortcuts: Shortcuts | None = None) -> Iterator[Pixels]:
        return (self.picture.to_array() for _ in times)


def _allocate(jpeg: JpegImageFile) -> None:
    """Gives Pillow NumPy's memory, which has huge pages. Otherwise page faults take a third of the decoding time."""
    if jpeg.mode == "RGB" and jpeg.tile:  # if the JPEG has no scan, Pillow would return this memory as the picture
        memory, layout = np.zeros((jpeg.height, jpeg.width, 4), np.uint8), ("RGB", 4 * jpeg.width, 1)
        jpeg.im = Image.core.map_buffer(memory, jpeg.size, "raw", 0, layout)  # type: ignore[attr-defined]


def _decode(name: str, image: Image.Image) -> Image.Image:
    has_scan = bool(getattr(image, "tile", None))
    with translating_errors(name):
        try:
            image.load()
        except OSError:
            if isinstance(image, JpegImageFile) and has_scan and (whole := _decode_without_end_marker(image)):
                return whole
            raise
    return image


def _decode_without_end_marker(image: JpegImageFile) -> Image.Image | None:
    """Decodes a JPEG that lacks its end marker. Gives None if pixels are missing too.

    libjpeg fills in missing data with zeros once it meets an end marker, and Pillow hides its warning. So the JPEG is
    decoded with other bytes before the marker as well: if no pixel changes, the decoder had all that it needed.
    """
    if image.fp is None:
        return None
    image.fp.seek(0)
    data = image.fp.read().removesuffix(b"\xff")
    if data.endswith(bytes(64)):  # space that a download reserved
        data = data.rstrip(b"\0")
    if not headers.has_every_scan(data, image.layers):
        return None

    filler = bytes(range(183, 20, -5))
    endings = (b"", filler + b"\xff\xd0" + filler + b"\xff\xd4" + filler)  # with restart markers, if one is due
    whole, padded = (JpegImageFile(io.BytesIO(data + ending + b"\xff\xd9")) for ending in endings)
    return None if ImageChops.difference(whole, padded).getbbox(alpha_only=False) else whole


class AnimationSource(Source):
    """Its length and limits are settled from the header. Frames are decoded as they are asked for."""

    def __init__(self, name: str, image: Image.Image, header: Header) -> None:
        self.name, self._image, self._header = name, image, _with_info(header, image)
        self._first = int(image.info.get("default_image", False))  # a PNG's poster is not part of its animation
        count = len(header.delays) if image.format == "GIF" else getattr(image, "n_frames", 1) - self._first

        width, height = map(max, image.size, header.extent)
        check_size(name, width, height)
        for amount, limit, unit in (
            (count, MAX_FRAMES, "frames"),
            (width * height, MAX_CANVAS_PIXELS, "pixels in a frame"),
            (width * height * count, MAX_ANIMATION_PIXELS, "pixels in all frames together"),
        ):
            if amount > limit:
                raise MediaError(
                    f"{name}: this {width}x{height} animation is over the limit of {limit:,} {unit}. "
                    "Convert it to a video."
                )
        if not 0 < count <= len(header.delays):
            raise MediaError(f"{name}: this animation is truncated or damaged: frames are missing. Get a whole copy.")

        delays = (delay if delay > 10 else 100 for delay in header.delays[:count])  # as browsers play them
        *self._times, self.duration = (milliseconds / 1000 for milliseconds in accumulate(delays, initial=0.0))
        self.holds = find_holds(self._times, self.duration)
        self.width, self.height = shown_size(image.size, self._header)
        self.recorded, self.edited = self._header.exif.captured, self._header.exif.edited

    def frame_times(self, keyframes_only: bool = False) -> Sequence[float]:
        return self._times

    def verify(self) -> None:
        next(self.frames_at([0.0]))

    def frames_at(self, times: Iterable[float], shortcuts: Shortcuts | None = None) -> Iterator[Pixels]:
        for seconds in times:
            index = self._first + bisect_right(self._times, seconds) - 1
            with translating_errors(self.name):
                if index < self._image.tell():
                    self._image.seek(0)
                self._image.seek(index)
                self._image.load()
            yield scale_to(Picture(self.name, self._image, self._header).to_array(), self.width, self.height)
