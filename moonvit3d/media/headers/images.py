"""The headers of images and animations. Each reader takes time in proportion to the file, and decodes nothing.

A reader also makes a copy of the file without its metadata, since a fault there makes Pillow refuse the picture.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from typing import BinaryIO, NamedTuple

from moonvit3d.errors import MediaError
from moonvit3d.media.colour import ColourTags
from moonvit3d.media.dates import parse_date, xmp_date
from moonvit3d.media.headers.boxes import MAX_METADATA_BYTES, Box, Margins, clean_aperture
from moonvit3d.media.headers.exif import Directory, Exif, exif_from_text, read_exif
from moonvit3d.media.source import check_size

MAX_FILE_BYTES = 2**32
MAX_FRAMES = 100_000  # of an animation: 55 minutes at 30 frames per second


@dataclass
class Header:
    content: bytes | None = None  # what Pillow is to decode, if not the file itself
    exif: Exif = field(default_factory=Exif)
    icc_profile: bytes | None = None
    colour_tags: ColourTags | None = None
    margins: Margins = field(default_factory=Margins)
    pictures: int = 1  # without thumbnails, gain maps and depth maps
    delays: Sequence[float] = ()  # of each frame of an animation, in milliseconds; cut off past MAX_FRAMES
    extent: tuple[int, int] = (0, 0)  # of a GIF's frames, which can enlarge its canvas


class JoinedJpegs(Exception):
    """The file is raw MJPEG: JPEGs of one size, one after the other."""


class CameraRaw(Exception):
    """The file is laid out as a TIFF, but its first picture is a thumbnail or the sensor's data."""


def read_content(name: str, file: BinaryIO, stop: int = MAX_FILE_BYTES + 1) -> bytes:
    if (size := min(stop, file.seek(0, io.SEEK_END))) > MAX_FILE_BYTES:
        raise MediaError(f"{name}: is over the limit of {MAX_FILE_BYTES:,} bytes for an image. Split or shrink it.")
    file.seek(0)
    return file.read(size)


def _cut_short(name: str) -> MediaError:
    return MediaError(f"{name}: this animation is truncated. Get a whole copy.")


# JPEG

_START_OF_SCAN, _COMMENT = 0xDA, 0xFE
_FRAME_HEADERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # those that have a length
_SCAN_OR_END = re.compile(rb"\xff[\xda\xd9]")
_NEXT_JPEG = re.compile(rb"[\0\xff\s]*?(--[\s -~]*?)?(?=\xff\xd8\xff)")  # after padding or a multipart boundary
_EXIF, _XMP, _ICC, _MPF = b"Exif\0", b"http://ns.adobe.com/xap/1.0/\0", b"ICC_PROFILE\0", b"MPF\0"
_IPTC = b"Photoshop 3.0\0"
_GAIN_MAP = re.compile(rb"hdrgm:|HDRGainMap|urn:iso:std:iso:ts:21496")
_MAX_MJPEG_PIXELS = 4096 * 2304  # larger JPEGs are photos
_MAX_SCANS = 500  # each costs a pass over the picture, in as little as 12 bytes. Encoders write about 10
_MAX_SEGMENTS = 100_000


class _JpegSegment(NamedTuple):
    marker: int
    start: int
    stop: int
    payload: bytes


def read_jpeg(name: str, file: BinaryIO, stop: int = 2**25) -> Header:
    """Raises `JoinedJpegs` for a video, of which no more than `stop` bytes are read."""
    data = read_content(name, file, stop)
    segments, *following = _jpegs(name, data)

    def payloads(prefix: bytes, jpeg: list[_JpegSegment] = segments) -> list[bytes]:
        return [each.payload[len(prefix) :] for each in jpeg if each.payload.startswith(prefix)]

    def is_preview(jpeg: list[_JpegSegment]) -> bool:
        """Some cameras append one without announcing it. Unlike a second photo, it has no date of its own."""
        is_smaller = _area(_frame_format(jpeg)) < _area(frame)
        return is_smaller and bool(payloads(_EXIF)) and not read_exif(b"".join(payloads(_EXIF, jpeg))).captured

    xmp, frame = b"".join(payloads(_XMP)), _frame_format(segments)
    announces_more = bool(payloads(_MPF)) or b"Container" in xmp  # a stereo pair, or previews, depth and gain maps
    is_video_size = _area(frame) <= _MAX_MJPEG_PIXELS
    if following and is_video_size and not announces_more and _frame_format(following[0]) == frame:
        raise JoinedJpegs
    if len(data) == stop:
        return read_jpeg(name, file, MAX_FILE_BYTES + 1)

    others = [each for each in following if (_frame_format(each) == frame if announces_more else not is_preview(each))]
    tables = [data[each.start : each.stop] for each in segments if not _is_metadata(each)]
    return Header(
        content=b"".join([data[:2], *tables, memoryview(data)[segments[-1].stop if segments else 2 :]]),
        exif=read_exif(b"".join(part[1:] for part in payloads(_EXIF)), xmp, b"".join(payloads(_IPTC))),
        icc_profile=b"".join(part[2:] for part in sorted(payloads(_ICC))),  # each begins with its number and the count
        pictures=1 + sum(not any(_GAIN_MAP.search(segment.payload) for segment in each) for each in others),
    )


def has_every_scan(jpeg: bytes, components: int) -> bool:
    """Whether, for each component, a scan has begun that holds the last bit of the last coefficient."""
    finished: set[int] = set()
    for match in re.finditer(rb"\xff\xda\0[\x08\x0a\x0c\x0e].((?:..){1,4}?)[\0-\x3f]\x3f[\0\x10]", jpeg, re.DOTALL):
        finished.update(match[1][::2])
    return len(finished) >= components


def _jpegs(name: str, data: bytes) -> Iterator[list[_JpegSegment]]:
    """The segments up to the first scan, of the first JPEG and of each that directly follows."""
    position, budget = 0, _MAX_SEGMENTS
    while segments := list(islice(_segments(data, position), budget)):
        if not position and len(segments) == budget:
            raise MediaError(f"{name}: is over the limit of {_MAX_SEGMENTS:,} JPEG segments. Save it again.")
        yield segments
        budget -= len(segments)

        markers = islice(_SCAN_OR_END.finditer(data, segments[-1].stop), _MAX_SCANS)
        scans, end = 1, None
        for end in markers:
            if end[0] == b"\xff\xd9":
                break
            scans += 1
        if not position and scans > _MAX_SCANS:
            raise MediaError(f"{name}: is over the limit of {_MAX_SCANS} JPEG scans. Save it again.")
        if not end or not (gap := _NEXT_JPEG.match(data, end.end(), end.end() + 4096)):
            return
        position = gap.end()
    if not position:
        yield []


def _segments(data: bytes, position: int) -> Iterator[_JpegSegment]:
    """As decoders do, it skips stray bytes between segments."""
    while match := _MARKER.search(data, position):
        position = match.start() + 2 + max(2, int.from_bytes(match[2]))
        yield _JpegSegment(match[1][0], match.start(), position, data[match.end() : position])
        if match[1][0] == _START_OF_SCAN:
            return


def _is_metadata(segment: _JpegSegment) -> bool:
    if segment.payload.startswith((b"JFIF", b"Adobe")) and len(segment.payload) >= 12:
        return False  # these two say whether the components are RGB, YCbCr or CMYK
    return 0xE0 <= segment.marker <= 0xEF or segment.marker == _COMMENT


def _frame_format(segments: list[_JpegSegment]) -> bytes:
    """The height, width and number of components."""
    return next((each.payload[1:6] for each in segments if each.marker in _FRAME_HEADERS), b"")


def _area(frame_format: bytes) -> int:
    return int.from_bytes(frame_format[:2]) * int.from_bytes(frame_format[2:4])


# PNG

EXIF_KEYWORD, XMP_KEYWORD = "Raw profile type exif", "XML:com.adobe.xmp"
_DATE_KEYWORD = "Creation Time"
_PIXEL_CHUNKS = (b"tRNS", b"acTL", b"fcTL", b"fdAT")  # ancillary, yet part of the picture


def read_png(name: str, file: BinaryIO) -> Header:
    """Reads on past the pixels, where some writers put the metadata."""
    data, content, position = read_content(name, file), io.BytesIO(), 8
    chunks, texts, delays = dict[bytes, bytes](), dict[str, bytes](), list[float]()
    content.write(data[:8])
    while (kind := data[position + 4 : position + 8]).isalpha() and b"IEND" not in chunks:
        start, position = position + 8, position + 12 + int.from_bytes(data[position : position + 4])
        if kind[:1].isupper() or kind in _PIXEL_CHUNKS:
            content.write(memoryview(data)[start - 8 : position])

        if kind == b"fcTL":
            numerator, denominator = (int.from_bytes(data[at : at + 2]) for at in (start + 20, start + 22))
            delays.append(numerator / (denominator or 100) * 1000)
        elif kind == b"fdAT" and position - 4 > len(data):
            raise _cut_short(name)
        elif kind in (b"eXIf", b"iCCP", b"cICP", b"cLLI", b"IEND"):
            chunks[kind] = data[start : position - 4]
        elif kind in (b"tEXt", b"zTXt", b"iTXt"):
            keyword, _, text = data[start : position - 4].partition(b"\0")
            if (key := keyword.decode("latin-1")) in (EXIF_KEYWORD, XMP_KEYWORD, _DATE_KEYWORD) and key not in texts:
                texts[key] = _png_text(kind, text)

    exif = chunks.get(b"eXIf") or exif_from_text(texts.get(EXIF_KEYWORD, b""))
    header = Header(content.getvalue(), read_exif(exif, texts.get(XMP_KEYWORD, b"")), delays=delays)
    header.exif = header.exif.completed_from(Exif(captured=parse_date(texts.get(_DATE_KEYWORD, b""))))
    if len(cicp := chunks.get(b"cICP", b"")) == 4:  # it overrides a profile
        header.colour_tags = ColourTags(cicp[0], cicp[1], int.from_bytes(chunks.get(b"cLLI", b"")[:4]) / 10_000)
    else:
        header.icc_profile = _inflate(chunks.get(b"iCCP", b"").partition(b"\0")[2][1:])
    return header


def _png_text(kind: bytes, data: bytes) -> bytes:
    if kind == b"iTXt":  # a compression flag and method, a language, a translated keyword, the text
        text = data[2:].split(b"\0", 2)[-1]
        return _inflate(text) if data[:1] == b"\1" else text
    return _inflate(data[1:]) if kind == b"zTXt" else data


def _inflate(data: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(data, MAX_METADATA_BYTES)
    except zlib.error:
        return b""


# GIF and WebP. Pillow gives a frame's delay only after decoding up to it.

_GIF_BLOCK = re.compile(rb"!(.)|,(.{8})(.)|;", re.DOTALL)  # an extension, a frame, the end


def read_gif(name: str, file: BinaryIO) -> Header:
    def palette_size(flags: bytes) -> int:
        return 6 << (flags[0] & 7) if flags >= b"\x80" else 0

    data, delays, delay, extent = read_content(name, file), list[float](), 0, (0, 0)
    position = 13 + palette_size(data[10:11])
    while (block := _GIF_BLOCK.search(data, position)) and block[0] != b";" and len(delays) <= MAX_FRAMES:
        position = block.end()
        if block[1] == b"\xf9":
            delay = 10 * int.from_bytes(data[position + 2 : position + 4], "little")
        elif block[2]:
            left, top, width, height = struct.unpack("<4H", block[2])
            extent = max(extent[0], left + width), max(extent[1], top + height)
            position += palette_size(block[3]) + 1
            delays.append(delay)
            delay = 0

        while position < len(data) and data[position]:
            position += 1 + data[position]
        if block[2] and position > len(data) and len(delays) > 1:
            raise _cut_short(name)
    return Header(data, delays=delays, extent=extent)


def read_webp(name: str, file: BinaryIO) -> Header:
    data, delays, position = read_content(name, file), list[float](), 12
    while (chunk := data[position : position + 23]) and chunk[:1] != b"\0" and len(delays) <= MAX_FRAMES:
        if chunk.startswith(b"ANMF"):
            delays.append(int.from_bytes(chunk[20:], "little"))
        position += 8 + (int.from_bytes(chunk[4:8], "little") + 1) // 2 * 2
    return Header(data, delays=delays)


# TIFF

_SUBFILE_TYPE, _WIDTH, _HEIGHT, _PHOTOMETRIC, _SUBDIRECTORIES, _ICC_PROFILE = 254, 256, 257, 262, 330, 34675
_THUMBNAIL, _MASK = 1, 4  # bits of the subfile type
_SENSOR_DATA = (32803, 34892)  # photometric interpretations: a colour filter array, and linear raw
_OFFSET_TAGS = (273, 324, 513, 519, 520, 521)  # of strips, tiles and old-style JPEG data

# The tags that say how the pixels are stored: size, samples, compression, strips, tiles, palette and JPEG tables.
_PIXEL_TAGS = {256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320, 322, 323, 324, 325, 332}
_PIXEL_TAGS |= {338, 339, 347, *range(512, 522), *range(529, 533)}


def read_tiff(name: str, file: BinaryIO) -> Header:
    """Raises `CameraRaw`."""
    first = Directory(file)
    if (first.integer(_SUBFILE_TYPE) or 0) & _THUMBNAIL or first.integer(_PHOTOMETRIC) in _SENSOR_DATA:
        raise CameraRaw
    if _WIDTH not in first:  # many writers put the directory last
        if _SUBDIRECTORIES in first:
            raise CameraRaw
        raise MediaError(f"{name}: this TIFF is truncated or damaged: its directory is missing. Get a whole copy.")
    width, height = first.integer(_WIDTH) or 0, first.integer(_HEIGHT) or 0
    check_size(name, width, height)

    # A stack of pages can be larger than memory, so the copy ends where the first page must have ended.
    last = max(first.offset, *map(first.largest, _OFFSET_TAGS), *map(first.end_of, _PIXEL_TAGS))
    content = io.BytesIO(read_content(name, file, last + 16 * width * height + MAX_METADATA_BYTES))
    content.seek(first.offset)
    content.write(first.with_only(_PIXEL_TAGS))

    pages = sum(
        _WIDTH in page and not (page.integer(_SUBFILE_TYPE) or 0) & (_THUMBNAIL | _MASK) for page in first.chain()
    )
    return Header(content.getvalue(), first.exif(), first.data(_ICC_PROFILE), pictures=pages)


# HEIC and AVIF

_AVIF_BRANDS = {b"avif", b"avis"}
_HEIF_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_SEQUENCE_BRANDS = {b"hevc", b"hevx", b"msf1"}
_METADATA_ITEM = re.compile(rb"(infe(?:\x02.{7}|\x03.{9}))(?:Exif|mime)", re.DOTALL)
_EXIF_ITEM = re.compile(rb"\0(?:\0\0\0|\x06Exif\0\0)((?:II\*\0|MM\0\*).{,131072})", re.DOTALL)


def heif_format(file: BinaryIO) -> str | None:
    """Either "AVIF" or "HEIC" for an image, and None for a video, which includes a HEIC sequence."""
    root = Box.root(file)
    file_type = root.content_of(b"ftyp")[:256]
    major, brands = file_type[:4], {file_type[start : start + 4] for start in range(0, len(file_type), 4)}
    if not brands & (_AVIF_BRANDS | _HEIF_BRANDS):
        return None

    has_tracks = any(root.find(b"moov"))
    if has_tracks and major not in _AVIF_BRANDS | _HEIF_BRANDS:
        return None
    if brands & _AVIF_BRANDS:
        return "AVIF"
    return None if has_tracks and brands & _SEQUENCE_BRANDS else "HEIC"


def read_heif(name: str, file: BinaryIO) -> Header:
    """The orientation is left to the decoder: in these formats it is a property, and EXIF does not count."""
    data, root = read_content(name, file), Box.root(file)
    content = io.BytesIO(data)
    for box in chain(root.find(b"meta"), root.find(b"moov", b"trak", b"meta")):
        content.seek(box.start)
        content.write(_METADATA_ITEM.sub(rb"\1skip", box.read()))  # decoders pass over an item of unknown type

    header = Header(content.getvalue(), delays=list(islice(_sample_delays(root), MAX_FRAMES + 1)))
    if header.content != data and (item := _EXIF_ITEM.search(data)):
        header.exif = read_exif(item[1])._replace(orientation=None, is_adobe_rgb=False)

    if header.content != data and not header.exif.captured and (start := data.find(b"<x:xmpmeta")) >= 0:
        header.exif = header.exif._replace(captured=xmp_date(data[start : start + MAX_METADATA_BYTES]))

    contents = ((box.kind, box.read(32)) for meta in islice(root.find(b"meta"), 1) for box in _primary_properties(meta))
    properties = {start[:4] if kind == b"colr" else kind: start for kind, start in contents}
    if len(nclx := properties.get(b"nclx", b"")) >= 8:
        primaries, transfer = struct.unpack_from(">HH", nclx, 4)
        peak_nits = int.from_bytes(properties.get(b"clli", b"")[:2])
        peak_nits = peak_nits or int.from_bytes(properties.get(b"mdcv", b"")[16:20]) // 10_000
        header.colour_tags = ColourTags(primaries, transfer, peak_nits)

    if len(size := properties.get(b"ispe", b"")) >= 12:
        header.margins = clean_aperture(properties.get(b"clap", b""), *struct.unpack_from(">II", size, 4))
    return header


def _sample_delays(root: Box) -> Iterator[float]:
    """Of the first track of pictures."""
    tracks = (each for each in root.find(b"moov", b"trak", b"mdia") if each.content_of(b"hdlr")[8:12] != b"soun")
    for media in islice(tracks, 1):
        clock, runs = media.content_of(b"mdhd"), media.content_of(b"minf", b"stbl", b"stts")[8:]
        if timescale := int.from_bytes(clock[20:24] if clock[:1] == b"\1" else clock[12:16]):
            for count, ticks in struct.iter_unpack(">II", runs[: len(runs) // 8 * 8]):
                yield from repeat(round(1000 * (ticks / timescale)), count)


def _primary_properties(meta: Box) -> list[Box]:
    """Those of the primary item, after the colour of its first tile. Thumbnails and gain maps have their own."""
    primary = int.from_bytes(meta.content_of(b"pitm")[4:8])
    properties = [each for container in meta.find(b"iprp", b"ipco") for each in container.children()]
    associations = _associations(meta.content_of(b"iprp", b"ipma"))

    def properties_of(item: int) -> list[Box]:
        return [properties[index - 1] for index in associations.get(item, []) if 0 < index <= len(properties)]

    id_size = 4 if meta.content_of(b"iref")[:1] == b"\1" else 2
    for reference in (box.read() for box in meta.find(b"iref", b"dimg")):  # an item, a count, the item's tiles
        if int.from_bytes(reference[:id_size]) == primary:
            tile = int.from_bytes(reference[id_size + 2 : 2 * id_size + 2])
            return [each for each in properties_of(tile) if each.kind == b"colr"] + properties_of(primary)
    return properties_of(primary)


def _associations(ipma: bytes) -> dict[int, list[int]]:
    """Each item's properties, counted from 1."""
    if len(ipma) < 8:
        return {}
    id_size = 4 if ipma[0] else 2
    index_size, mask = (2, 0x7FFF) if ipma[3] & 1 else (1, 0x7F)

    entries, associations = io.BytesIO(ipma[8:]), {}
    while item := entries.read(id_size):
        count = int.from_bytes(entries.read(1))
        associations[int.from_bytes(item)] = [int.from_bytes(entries.read(index_size)) & mask for _ in range(count)]
    return associations
