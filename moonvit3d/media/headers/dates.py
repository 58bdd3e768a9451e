"""Capture dates outside EXIF: in XMP, IPTC, a video's tags and a camcorder's stream.

A date keeps the camera's own offset from UTC, and is naive where the file gives none. Its zone is `datetime.UTC` itself
only where the file gives the instant and not the camera's clock.
"""

import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta, timezone

_DATE = re.compile(
    rb"\s*(\d{4})[:/-](\d\d)[:/-](\d\d)(?:[ T](\d\d:\d\d(?::\d\d)?)[.\d\0 ]*(Z|[+-]\d\d:?\d\d)?|(?=[\0\"'<]|$))"
)
_FIRST_PHOTOGRAPH = date(1826, 1, 1)
_MATROSKA_EPOCH = datetime(2001, 1, 1, tzinfo=UTC)
_CAMERA_AT_UTC = timezone(timedelta(0), "+00:00")

# When the picture was taken, and then when it was first stored. Sony's videos have XML of their own.
XMP_TAKEN = (b"exif:DateTimeOriginal", b"photoshop:DateCreated", b"xmpDM:shotDate", b"CreationDate value")
XMP_STORED = (b"exif:DateTimeDigitized", b"xmp:CreateDate", b"xap:CreateDate")

_IPTC_DATE, _IPTC_TIME = rb"\x1c\x02\x37\0\x08(\d{4})(\d\d)(\d\d)", rb"\x1c\x02\x3c\0.(\d\d)(\d\d)(\d\d)([+-]\d{4})?"
_MDPM = re.compile(rb"\x17\xee\x8c\x60\xf8\x4d\x11\xd9\x8c\xd6\x08\0\x20\x0c\x9a\x66MDPM(.{,1500})", re.DOTALL)
_DV_PACKS = re.compile(rb"\x62.(...)\x63.(...)", re.DOTALL)  # the date, then the time
_DV_VIDEO_DATA = slice(240, 480)  # the three VAUX blocks of a frame's first sequence


def parse_date(text: bytes, zone: bytes = b"") -> datetime | None:
    """None for what a camera with no clock writes: blanks, zeros, the Unix epoch, or a year still to come."""
    if not (match := _DATE.match(text + zone)):
        return None
    year, month, day, time, offset = (each.decode() for each in match.groups(b""))
    try:
        moment = datetime.fromisoformat(f"{year}-{month}-{day} {time or '00:00'}{offset}")
    except ValueError:
        return parse_date(text) if zone else None
    if offset != "Z" and moment.tzinfo is UTC:
        moment = moment.replace(tzinfo=_CAMERA_AT_UTC)
    is_plausible = _FIRST_PHOTOGRAPH <= moment.date() != date(1970, 1, 1) and moment.year <= date.today().year + 1
    return moment if is_plausible else None


def xmp_date(xmp: bytes, keys: tuple[bytes, ...] = XMP_TAKEN + XMP_STORED) -> datetime | None:
    """From the first of these properties that holds one, as an attribute or an element."""
    matches = (re.search(key + rb"""(?:\s*=\s*["']|>)(.{,64})""", xmp, re.DOTALL) for key in keys)
    return next(filter(None, (parse_date(match[1]) for match in matches if match)), None)


def iptc_date(iptc: bytes) -> datetime | None:
    if not (day := re.search(_IPTC_DATE, iptc)):
        return None
    time = re.search(_IPTC_TIME, iptc, re.DOTALL)
    return parse_date(b"%s-%s-%s" % day.groups() + (b" %s:%s:%s%s" % time.groups(b"") if time else b""))


def tag_date(tags: Mapping[str, str]) -> datetime | None:
    """From a video's tags, with lower-case keys. `creation_time` is last: it is in UTC, and an export renews it."""
    for key in ("com.apple.quicktime.creationdate", "date_recorded", "date", "creation_time"):
        moment = parse_date(tags.get(key, "").encode(errors="ignore"))
        if moment and key != "creation_time":
            return moment
    if not moment or moment.year <= 1970 or moment == _MATROSKA_EPOCH:  # a clock that was never set
        return None
    local = parse_date(b"2000-01-01 00:00", tags.get("com.samsung.android.utc_offset", "").encode(errors="ignore"))
    return moment.astimezone(local.tzinfo) if local and local.tzinfo else moment


def camcorder_date(codec: str, packet: bytes) -> datetime | None:
    """From the first frame of an AVCHD or DV recording. Both write their numbers as binary-coded decimals."""
    if codec == "dvvideo" and (packs := _DV_PACKS.search(packet[_DV_VIDEO_DATA])):
        fields = zip(packs[1] + packs[2], (0x3F, 0x1F, 0xFF, 0x7F, 0x7F, 0x3F), strict=True)
        day, month, year, second, minute, hour = (byte & mask for byte, mask in fields)
        century = 0x19 if year >= 0x70 else 0x20
        return parse_date(b"%x%02x-%02x-%02x %02x:%02x:%02x" % (century, year, month, day, hour, minute, second))

    if not (match := _MDPM.search(packet)):
        return None
    data = match[1].replace(b"\0\0\3", b"\0\0")  # H.264 escapes runs of zeros
    entries = {data[at]: data[at + 1 : at + 5] for at in range(1, len(data), 5)[: int.from_bytes(data[:1])]}
    if len(stamp := entries.get(0x18, b"") + entries.get(0x19, b"")) != 8:
        return None
    zone, *numbers = stamp  # the zone's bits: unused, summer time, sign, four for the hours, and a half hour
    offset = b"%c%02d:%02d" % (b"-" if zone & 0x20 else b"+", zone >> 1 & 15, 30 * (zone & 1))
    return parse_date(b"%02x%02x-%02x-%02x %02x:%02x:%02x" % tuple(numbers), b"" if zone == 0xFF else offset)
