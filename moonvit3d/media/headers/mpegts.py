"""MPEG-TS packet headers."""

import re
from typing import BinaryIO

from moonvit3d.media.headers.boxes import read_at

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
