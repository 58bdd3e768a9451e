"""JPEG segments, and what follows a JPEG's end."""

import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ImageFile

from moonvit3d.media.headers.metadata import Edit, Metadata, read_at
from moonvit3d.media.headers.tiff import read_orientation

END_MARKER = b"\xff\xd9"
_START_OF_SCAN, _COMMENT = 0xDA, 0xFE
_FRAME_HEADERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # those that have a length
_NEXT_JPEG = re.compile(rb"[\0\xff\s]*?(--[\s -~]*?)?(?=\xff\xd8\xff)")  # after padding or a multipart boundary
_EXIF, _XMP, _ICC, _MPF = b"Exif\0", b"http://ns.adobe.com/xap/1.0/\0", b"ICC_PROFILE\0", b"MPF\0"
_GAIN_MAP = re.compile(rb"hdrgm:|HDRGainMap|urn:iso:std:iso:ts:21496")
_MAX_MJPEG_PIXELS = 4096 * 2304  # larger JPEGs are photos
_BLOCK = 2**17


class _Segment(NamedTuple):
    marker: int
    start: int
    stop: int
    data: bytes


class JoinedJpegs(Exception):
    """The file is raw MJPEG: JPEGs of one size, one after the other."""


def read_jpeg(name: str, file: BinaryIO) -> Metadata:
    """Raises `JoinedJpegs` for a video."""
    segments = list(_segments(file, 0))

    def payloads(prefix: bytes) -> list[bytes]:
        return [each.data[len(prefix) :] for each in segments if each.data.startswith(prefix)]

    xmp = b"".join(payloads(_XMP))
    metadata = Metadata(
        orientation=read_orientation(b"".join(part[1:] for part in payloads(_EXIF)), xmp),
        icc_profile=b"".join(part[2:] for part in sorted(payloads(_ICC))),  # each begins with its number and the count
        edits=[Edit(each.start, each.stop) for each in segments if _is_metadata(each)],
    )

    if not segments:
        return metadata
    announces_more = bool(payloads(_MPF)) or b"Container" in xmp  # a stereo pair, or previews, depth and gain maps
    frame, scan_start = _frame_format(segments), segments[-1].stop

    def count_pictures(position: int) -> int:
        return 1 + sum(
            (not announces_more or _frame_format(each) == frame) and not any(_GAIN_MAP.search(s.data) for s in each)
            for each in _following_jpegs(file, max(scan_start, position))
        )

    if int.from_bytes(frame[:2]) * int.from_bytes(frame[2:4]) > _MAX_MJPEG_PIXELS:
        # Searching a photo for its end would slow it down. The decoder stops within one read of there.
        metadata.count_after_decoding = lambda: count_pictures(file.tell() - ImageFile.MAXBLOCK - len(END_MARKER))
    elif following := next(_following_jpegs(file, scan_start), None):
        if not announces_more and _frame_format(following) == frame:
            raise JoinedJpegs
        metadata.pictures = count_pictures(scan_start)
    return metadata


def has_every_scan(data: bytes, components: int) -> bool:
    """Whether, for each component, a scan has begun that holds the last bit of the last coefficient."""
    finished: set[int] = set()
    for match in re.finditer(rb"\xff\xda\0[\x08\x0a\x0c\x0e].((?:..){1,4}?)[\0-\x3f]\x3f[\0\x10]", data, re.DOTALL):
        finished.update(match[1][::2])
    return len(finished) >= components


def _segments(file: BinaryIO, position: int) -> Iterator[_Segment]:
    """Up to the first scan. As decoders do, it skips stray bytes between segments."""
    while match := _MARKER.search(read_at(file, position, 1024)):
        marker, start = match[1][0], position + match.start()
        position = start + 2 + max(2, int.from_bytes(match[2]))
        yield _Segment(marker, start, position, read_at(file, start + 4, position - start - 4))
        if marker == _START_OF_SCAN:
            return


def _is_metadata(segment: _Segment) -> bool:
    if segment.data.startswith((b"JFIF", b"Adobe")) and len(segment.data) >= 12:
        return False  # these two say whether the components are RGB, YCbCr or CMYK
    return 0xE0 <= segment.marker <= 0xEF or segment.marker == _COMMENT


def _frame_format(segments: list[_Segment]) -> bytes:
    """The height, width and number of components."""
    return next((each.data[1:6] for each in segments if each.marker in _FRAME_HEADERS), b"")


def _following_jpegs(file: BinaryIO, position: int) -> Iterator[list[_Segment]]:
    """The segments of each JPEG that directly follows the one whose scan data is at `position`."""
    while (end := _find_end(file, position)) and (gap := _NEXT_JPEG.match(read_at(file, end, 4096))):
        if not (segments := list(_segments(file, end + gap.end()))):
            return
        yield segments
        position = segments[-1].stop


def _find_end(file: BinaryIO, position: int) -> int | None:
    """Just after the next end marker. On a photo's scan data, NumPy is several times faster than `bytes.find`."""
    while len(block := np.frombuffer(read_at(file, position, _BLOCK + 1), np.uint8)) > 1:
        is_marker = (block[:-1] == END_MARKER[0]) & (block[1:] == END_MARKER[1])
        if is_marker.any():
            return position + int(is_marker.argmax()) + len(END_MARKER)
        position += _BLOCK
    return None
