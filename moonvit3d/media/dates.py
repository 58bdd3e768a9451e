"""Capture dates outside EXIF: in XMP, IPTC, a video's tags, a camcorder's stream, and files beside the photo or video.

A date keeps the camera's offset from UTC, and is naive if the file gives none. Its `tzinfo` is the object
`datetime.UTC` only if the file gives the time in UTC, so that the time on the camera's clock is unknown.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path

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

_MAX_SIDECAR_BYTES = 2**20
_SUPPLEMENT = ".supplemental-metadata"
_TAKEOUT_NAME_LENGTH = 46  # Takeout cuts a sidecar's name here, before it adds a copy's number and ".json"
_EDITED = "edited|effects|bearbeitet|modifié|modifie\u0301|editado|editada|modificato|bewerkt|edytowane|編集済み"
_STEM = re.compile(rf"(?P<original>.*?)(?:-(?:{_EDITED}))?(?P<copy>\(\d+\))?", re.DOTALL | re.IGNORECASE)
_MOTION_SUFFIXES = (".mp4", ".mov")  # the video of a Live Photo shares the sidecar of its still
_STILL_SUFFIXES = (".HEIC", ".heic", ".JPG", ".jpg")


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

    def tag(key: str) -> bytes:
        return tags.get(key, "").encode(errors="ignore")

    for key in ("com.apple.quicktime.creationdate", "date_recorded", "date"):
        if moment := parse_date(tag(key)):
            return moment
    moment = parse_date(tag("creation_time"))
    if not moment or moment.year <= 1970 or moment == _MATROSKA_EPOCH:  # a clock that was never set
        return None
    local = parse_date(b"2000-01-01 00:00", tag("com.samsung.android.utc_offset"))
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


def sidecar_date(path: Path) -> datetime | None:
    """From an XMP file beside this one, else from Google Takeout's JSON. A faulty sidecar is ignored."""
    for name in (f"{base}.{suffix}" for base in (path.name, path.stem) for suffix in ("xmp", "XMP")):
        if date := xmp_date(_read_sidecar(path.parent / name).replace(b"\0", b"")):  # it may be in UTF-16
            return date
    for name in dict.fromkeys(_takeout_names(path)):
        if content := _read_sidecar(path.parent / name):
            with suppress(ValueError, LookupError, TypeError, OverflowError, OSError, RecursionError):
                if seconds := int(json.loads(content)["photoTakenTime"]["timestamp"]):
                    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)  # it may be negative
    return None


def _takeout_names(path: Path) -> Iterator[str]:
    """The likeliest first. The sidecar of `a(1).jpg` is `a.jpg(1).json`, and `a-edited.jpg` shares that of `a.jpg`."""
    match = _STEM.fullmatch(path.stem)
    assert match
    for stem, copy in ((path.stem, ""), (match["original"], match["copy"] or "")):
        for length in reversed(range(len(_SUPPLEMENT) + 1)):
            yield f"{stem}{path.suffix}{_SUPPLEMENT[:length]}{copy}.json"
        stills = _STILL_SUFFIXES if path.suffix.lower() in _MOTION_SUFFIXES else ()
        for suffix in (path.suffix, "", *stills):
            for supplement in (_SUPPLEMENT, ""):
                yield f"{(stem + suffix + supplement)[:_TAKEOUT_NAME_LENGTH]}{copy}.json"


def _read_sidecar(path: Path) -> bytes:
    if os.path.isfile(path):  # noqa: PTH113 (pathlib raises for a name that is too long)
        with suppress(OSError), path.open("rb") as file:
            return file.read(_MAX_SIDECAR_BYTES)
    return b""
