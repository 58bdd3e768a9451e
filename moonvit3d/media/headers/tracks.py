"""What PyAV does not expose of a container: a track's crop and Dolby Vision profile, skipped data, and MPEG-TS ids."""

import io
import re
import struct
from collections.abc import Iterator
from datetime import datetime
from itertools import chain, islice
from typing import BinaryIO, NamedTuple

from moonvit3d.media.headers.boxes import Box, Margins, clean_aperture, read_at
from moonvit3d.media.headers.exif import read_exif

_DOLBY_BOXES = (b"dvcC", b"dvvC", b"dvwC")
_VISUAL_SAMPLE_ENTRY_BYTES = 78
_USER_DATA_BYTES = 2**18  # of each box; a camera's date comes before its telemetry

# Matroska's element ids.
_SEGMENT, _TRACKS, _TRACK_ENTRY, _VIDEO = 0x18538067, 0x1654AE6B, 0xAE, 0xE0
_CLUSTER, _BLOCK_GROUP, _BLOCKS = 0x1F43B675, 0xA0, (0xA1, 0xA3)
_CROP_LEFT_TOP_RIGHT_BOTTOM = (0x54CC, 0x54BB, 0x54DD, 0x54AA)
_ADDITION_MAPPING, _ADDITION_TYPE, _ADDITION_DATA = 0x41E4, 0x41E7, 0x41ED


class Track(NamedTuple):
    margins: Margins = Margins()
    dolby_configuration: bytes = b""

    @property
    def needs_dolby_decoder(self) -> bool:
        """Profile 5, and its like for AV1 and stereo, have no base layer in ordinary colours."""
        if len(self.dolby_configuration) < 5:
            return False
        profile, compatibility = self.dolby_configuration[2] >> 1, self.dolby_configuration[4] >> 4
        return profile == 5 or (profile >= 10 and compatibility == 0)


def read_mov_track(file: BinaryIO, track_id: int) -> Track:
    for track in Box.root(file).find(b"moov", b"trak"):
        header = track.content_of(b"tkhd")
        id_at = 20 if header[:1] == b"\1" else 12
        if int.from_bytes(header[id_at : id_at + 4]) != track_id:
            continue

        for descriptions in track.find(b"mdia", b"minf", b"stbl", b"stsd"):
            entry = next(descriptions.children(), None)
            if entry and len(size := read_at(file, entry.start + 24, 4)) == 4:
                boxes = {box.kind: box.read() for box in entry.children(_VISUAL_SAMPLE_ENTRY_BYTES)}
                margins = clean_aperture(boxes.get(b"clap", b""), *struct.unpack(">HH", size))
                return Track(margins, b"".join(boxes.get(kind, b"") for kind in _DOLBY_BOXES))
    return Track()


def read_matroska_track(file: BinaryIO, video_number: int) -> Track:
    """`video_number` counts the video tracks from 0."""
    entries = (_fields(entry) for kind, entry in _children(_matroska_tracks(file)) if kind == _TRACK_ENTRY)
    entry = next(islice((entry for entry in entries if _VIDEO in entry), video_number, None), {})

    video, addition = _fields(entry.get(_VIDEO, b"")), _fields(entry.get(_ADDITION_MAPPING, b""))
    margins = Margins(*(int.from_bytes(video.get(side, b"")) for side in _CROP_LEFT_TOP_RIGHT_BOTTOM))
    return Track(margins, addition.get(_ADDITION_DATA, b"") if addition.get(_ADDITION_TYPE) in _DOLBY_BOXES else b"")


def movie_date(file: BinaryIO) -> datetime | None:
    """From the EXIF, XMP or XML that cameras and editors put into an MP4 or MOV."""
    root = Box.root(file)
    boxes = chain(root.find(b"moov", b"udta"), (box for box in root.children() if box.kind in (b"uuid", b"meta")))
    data = b"".join(box.read(_USER_DATA_BYTES) for box in islice(boxes, 8))
    return read_exif(data.partition(b"Exif\0\0")[2], data).captured


def has_several_movies(file: BinaryIO) -> bool:
    """As when MP4 files are joined end to end."""
    return sum(1 for _ in Box.root(file).find(b"moov")) > 1


def is_open_ended(file: BinaryIO) -> bool:
    """Whether it is a fragmented MP4 that states no total length, as a recorder writes it to survive a crash."""
    root = Box.root(file)
    if not any(root.find(b"moov", b"mvex")):
        return False
    index = next((box.read(32) for box in root.find(b"sidx")), b"")
    indexed_fragments = int.from_bytes(index[30:32] if index[:1] == b"\1" else index[22:24])
    return indexed_fragments <= 1 and not any(root.content_of(b"moov", b"mvex", b"mehd")[4:])


def whole_fragments_end(file: BinaryIO) -> int:
    """The file's size, less the header of a last fragment whose frames were never written. FFmpeg fails on that."""
    size, end = file.seek(0, io.SEEK_END), 0
    if read_at(file, 4, 4) == b"ftyp":
        for box in Box.root(file).children():
            if box.kind == b"moof" and box.stop == size:
                return end
            end = box.stop
    return size


def is_encrypted_movie(file: BinaryIO) -> bool:
    descriptions = Box.root(file).find(b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")
    return any(entry.kind in (b"encv", b"drmi") for box in descriptions for entry in islice(box.children(), 1))


def is_matroska_intact(file: BinaryIO, block: int, later_block: int) -> bool:
    """Whether the elements lead from one block to the other. Each is given by the position of its data.

    Where the first one's header begins is not known. The true place is among those that are tried, so an intact file
    always passes.
    """
    places = range(max(0, block - 9), block - 1)  # an id of one byte, and a size of up to eight
    headers = [
        at for at in places for kind, start, _ in islice(_elements(file, at), 1) if kind in _BLOCKS and start == block
    ]

    def leads_there(position: int) -> bool:
        starts = (start for _, start, _ in _elements(file, position, enter=(_CLUSTER, _BLOCK_GROUP)))
        return next((start for start in starts if start >= later_block), None) == later_block

    return not headers or any(map(leads_there, headers))


def _matroska_tracks(file: BinaryIO) -> bytes:
    for kind, start, _ in _elements(file, 0):
        if kind == _SEGMENT:
            tracks = (each for each in _elements(file, start) if each[0] == _TRACKS)
            return next((read_at(file, position, size) for _, position, size in tracks), b"")
    return b""


def _fields(element: bytes) -> dict[int, bytes]:
    return dict(_children(element))


def _children(element: bytes) -> Iterator[tuple[int, bytes]]:
    return ((kind, element[start : start + size]) for kind, start, size in _elements(io.BytesIO(element), 0))


def _elements(file: BinaryIO, position: int, enter: tuple[int, ...] = ()) -> Iterator[tuple[int, int, int]]:
    """Each EBML element's id, and the start and size of its data. A number's leading zero bits give its length."""
    while (header := read_at(file, position, 12)) and header[0]:
        id_length = 9 - header[0].bit_length()
        if len(header) <= id_length:
            return
        size_length = 9 - header[id_length].bit_length()
        size = int.from_bytes(header[id_length : id_length + size_length]) % 2 ** (7 * size_length)

        position += id_length + size_length
        yield (kind := int.from_bytes(header[:id_length])), position, size
        position += 0 if kind in enter else size


_UNIT_START = re.compile(rb"\x47(?=([\x40-\x5f].)([\x10-\x1f\x30-\x3f])(.))", re.DOTALL)
_VIDEO_PES = re.compile(rb"\0\0\x01[\xe0-\xef]")


def video_pids(file: BinaryIO, start: int, stop: int) -> set[int]:
    """The ids of the streams in which a video frame begins within these bytes."""
    data, pids = read_at(file, start, stop - start), set()
    for match in _UNIT_START.finditer(data):
        adaptation_field = 1 + match[3][0] if match[2][0] & 0x20 else 0
        if _VIDEO_PES.match(data, match.start() + 4 + adaptation_field):
            pids.add(int.from_bytes(match[1]) & 0x1FFF)
    return pids
