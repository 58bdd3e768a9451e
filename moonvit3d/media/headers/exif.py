"""EXIF, and the TIFF directories that it is made of. Pillow parses every tag, and warns or fails on a faulty one."""

import io
import re
import struct
from collections.abc import Iterator
from datetime import datetime
from typing import BinaryIO, Literal, NamedTuple

from moonvit3d.media.dates import XMP_STORED, XMP_TAKEN, iptc_date, parse_date, xmp_date
from moonvit3d.media.headers.boxes import MAX_METADATA_BYTES, read_at

_ORIENTATION, _PRIMARIES, _XMP, _IPTC, _COLOUR_SPACE = 274, 319, 700, 33723, 40961
_EXIF_DIRECTORY, _GPS_DIRECTORY, _INTEROP_DIRECTORY = 34665, 34853, 40965
_TAKEN, _DIGITIZED, _EDITED = (36867, 36881), (36868, 36882), (306, 36880)  # the tags of a date and of its offset
_GPS_TIME, _GPS_DATE, _INTEROP_INDEX = 7, 29, 1
_SRGB, _ADOBE_RGB, _ADOBE_GREEN = 1, 2, [0.21, 0.71]
_ASCII = 2
_TYPES = {1: "B", _ASCII: "B", 3: "H", 4: "L", 5: "LL", 6: "b", 7: "B", 8: "h", 9: "l", 10: "ll", 11: "f", 12: "d"}
_TYPES |= {13: "L", 16: "Q", 18: "Q"}
_MAX_ENTRIES = 2**18  # of a chain of directories, which may overlap or loop


class Exif(NamedTuple):
    orientation: int | None = None
    captured: datetime | None = None
    edited: datetime | None = None
    is_adobe_rgb: bool = False

    def completed_from(self, other: "Exif") -> "Exif":
        return Exif._make(ours or theirs for ours, theirs in zip(self, other, strict=True))


class Directory:
    """One image file directory, by default the first. A value is read only when asked for."""

    def __init__(self, file: BinaryIO, offset: int | None = None) -> None:
        head = read_at(file, 0, 16)
        self._file = file
        self._order: Literal["little", "big"] = "little" if head[:2] == b"II" else "big"
        self._word, self._count_size = (8, 8) if self._int(head[2:4]) == 43 else (4, 2)  # BigTIFF, or classic
        self.offset = self._int(head[self._word : 2 * self._word]) if offset is None else offset

        entry_size = 4 + 2 * self._word  # tag, type, count, and the value or its offset
        self._count = min(self._int(read_at(file, self.offset, self._count_size)), 2**16)
        table = read_at(file, self.offset + self._count_size, self._count * entry_size)
        entries = (table[start : start + entry_size] for start in range(0, len(table) - entry_size + 1, entry_size))
        self._entries = {self._int(entry[:2]): entry for entry in entries}
        self._next = self._int(read_at(file, self.offset + self._count_size + len(table), self._word))

    def __contains__(self, tag: int) -> bool:
        return tag in self._entries

    def chain(self) -> Iterator["Directory"]:
        """This directory and its successors."""
        directory, seen, entries = self, {0}, 0
        while directory.offset not in seen and entries < _MAX_ENTRIES:
            yield directory
            seen.add(directory.offset)
            entries += max(directory._count, 8)
            directory = Directory(self._file, directory._next)

    def data(self, tag: int, limit: int = MAX_METADATA_BYTES) -> bytes:
        """Empty if the tag is absent, or its type unknown."""
        size, value = self._value(tag)
        return value[:size] if size <= self._word else read_at(self._file, self._int(value), min(size, limit))

    def integer(self, tag: int) -> int | None:
        """The first value, of whichever type the writer chose, if it is a whole number."""
        data, layout = self.data(tag, 8), self._format(tag)
        if not data or len(data) < struct.calcsize(layout):
            return None
        if self._int(self._entries[tag][2:4]) == _ASCII:
            return int(data[:1]) if data[:1].isdigit() else None

        numerator, denominator, *_ = (*struct.unpack_from(layout, data), 1)
        return int(numerator // denominator) if denominator and numerator % denominator == 0 else None

    def fractions(self, tag: int) -> list[float]:
        """Up to six values. Empty if the tag is of another type."""
        data, layout = self.data(tag, 48), self._format(tag)
        pairs = struct.iter_unpack(layout, data[: len(data) // 8 * 8]) if layout.endswith("LL") else ()
        return [numerator / (denominator or 1) for numerator, denominator in pairs]

    def largest(self, tag: int) -> int:
        """Of a list of offsets."""
        data, size = self.data(tag), max(2, struct.calcsize(self._format(tag)))
        return max((self._int(data[start : start + size]) for start in range(0, len(data), size)), default=0)

    def end_of(self, tag: int) -> int:
        """Where the tag's values end in the file, or 0 if they lie in the directory."""
        size, value = self._value(tag)
        return self._int(value) + size if size > self._word else 0

    def with_only(self, tags: set[int]) -> bytes:
        """The directory as stored, but with no other tags and no successor."""
        kept = [entry for tag, entry in self._entries.items() if tag in tags]
        return len(kept).to_bytes(self._count_size, self._order) + b"".join(kept) + bytes(self._word)

    def exif(self, xmp: bytes = b"", iptc: bytes = b"") -> Exif:
        """What EXIF lacks is taken from XMP and IPTC, which a TIFF holds in tags of its own."""
        details, xmp = self.below(_EXIF_DIRECTORY), xmp or self.data(_XMP)

        def dated(date: int, offset: int) -> datetime | None:
            return parse_date(
                self.data(date, 32) or details.data(date, 32), self.data(offset, 8) or details.data(offset, 8)
            )

        taken = dated(*_TAKEN) or xmp_date(xmp, XMP_TAKEN) or iptc_date(iptc or self.data(_IPTC))
        captured = taken or dated(*_DIGITIZED) or xmp_date(xmp, XMP_STORED) or self._gps_date()
        orientation = self.integer(_ORIENTATION)
        if orientation is None and (match := re.search(rb'tiff:Orientation(?:="|>)(\d)', xmp)):
            orientation = int(match[1])
        edited = dated(*_EDITED) or xmp_date(xmp, (b"xmp:ModifyDate",))
        return Exif(orientation, captured, edited, self._is_adobe_rgb(details))

    def below(self, tag: int) -> "Directory":
        """The directory that the tag points to. Without one, it is this one, where some writers put the same tags."""
        return Directory(self._file, offset) if (offset := self.integer(tag)) else self

    def _gps_date(self) -> datetime | None:
        gps = self.below(_GPS_DIRECTORY)
        if len(time := gps.fractions(_GPS_TIME)) != 3:
            return None
        return parse_date(gps.data(_GPS_DATE, 10) + b" %02d:%02d:%02dZ" % tuple(time))

    def _is_adobe_rgb(self, details: "Directory") -> bool:
        """Cameras embed no profile. They call the colour space uncalibrated, and name it in one of three ways."""
        space, index = details.integer(_COLOUR_SPACE), details.below(_INTEROP_DIRECTORY).data(_INTEROP_INDEX, 4)
        green = [round(each, 2) for each in self.fractions(_PRIMARIES)[2:4]]
        return space != _SRGB and (space == _ADOBE_RGB or index.startswith(b"R03") or green == _ADOBE_GREEN)

    def _value(self, tag: int) -> tuple[int, bytes]:
        entry = self._entries.get(tag, b"")
        return self._int(entry[4 : 4 + self._word]) * struct.calcsize(self._format(tag)), entry[4 + self._word :]

    def _format(self, tag: int) -> str:
        kind = self._int(self._entries.get(tag, b"")[2:4])
        return ("<" if self._order == "little" else ">") + _TYPES.get(kind, "")

    def _int(self, data: bytes) -> int:
        return int.from_bytes(data, self._order)


def read_exif(exif: bytes, xmp: bytes = b"", iptc: bytes = b"") -> Exif:
    """No other tag is parsed, so none can get in the way."""
    header = re.search(rb"II|MM", exif[:64])  # after "Exif", which some writers repeat
    return Directory(io.BytesIO(exif[header.start() :] if header else b"")).exif(xmp, iptc)


def exif_from_text(text: bytes) -> bytes:
    """In a PNG, ImageMagick stores EXIF as three lines of header, then hexadecimal."""
    try:
        return bytes.fromhex(text.split(b"\n", 3)[-1].replace(b"\n", b"").decode())
    except ValueError:
        return b""
