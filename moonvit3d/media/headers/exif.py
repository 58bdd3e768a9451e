"""EXIF, and the TIFF directories that it is made of. Pillow parses every tag, and warns or fails on a faulty one."""

import io
import re
import struct
from collections.abc import Iterator
from datetime import date, datetime
from typing import BinaryIO, Literal, NamedTuple

from moonvit3d.media.headers.boxes import MAX_METADATA_BYTES, read_at

_ORIENTATION, _EXIF_DIRECTORY, _DATE_TIME_ORIGINAL, _OFFSET_TIME_ORIGINAL = 274, 34665, 36867, 36881
_ASCII = 2
_TYPES = {1: "B", _ASCII: "B", 3: "H", 4: "L", 5: "LL", 6: "b", 7: "B", 8: "h", 9: "l", 10: "ll", 11: "f", 12: "d"}
_TYPES |= {13: "L", 16: "Q", 18: "Q"}
_MAX_ENTRIES = 2**18  # of a chain of directories, which may overlap or loop
_DATE = re.compile(rb"(\d{4})[:/-](\d\d)[:/-](\d\d)[ T](\d\d:\d\d(?::\d\d)?)[.\d\0 ]*(Z|[+-]\d\d:\d\d)?")
_FIRST_PHOTOGRAPH = date(1826, 1, 1)


class Exif(NamedTuple):
    orientation: int | None = None
    captured: datetime | None = None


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

    def exif(self) -> Exif:
        dated = self if _DATE_TIME_ORIGINAL in self else Directory(self._file, self.integer(_EXIF_DIRECTORY))
        captured = _parse_date(dated.data(_DATE_TIME_ORIGINAL, 32), dated.data(_OFFSET_TIME_ORIGINAL, 8))
        return Exif(self.integer(_ORIENTATION), captured)

    def _value(self, tag: int) -> tuple[int, bytes]:
        entry = self._entries.get(tag, b"")
        return self._int(entry[4 : 4 + self._word]) * struct.calcsize(self._format(tag)), entry[4 + self._word :]

    def _format(self, tag: int) -> str:
        kind = self._int(self._entries.get(tag, b"")[2:4])
        return ("<" if self._order == "little" else ">") + _TYPES.get(kind, "")

    def _int(self, data: bytes) -> int:
        return int.from_bytes(data, self._order)


def read_exif(exif: bytes, xmp: bytes = b"") -> Exif:
    """What EXIF lacks is taken from XMP. No other tag is parsed, so none can get in the way."""
    header = re.search(rb"II|MM", exif[:64])  # after "Exif", which some writers repeat
    orientation, captured = Directory(io.BytesIO(exif[header.start() :])).exif() if header else Exif()

    if orientation is None and (match := re.search(rb'tiff:Orientation(?:="|>)(\d)', xmp)):
        orientation = int(match[1])
    if captured is None and (match := re.search(rb'exif:DateTimeOriginal(?:="|>)(.{,40})', xmp)):
        captured = _parse_date(match[1])
    return Exif(orientation, captured)


def exif_from_text(text: bytes) -> bytes:
    """In a PNG, ImageMagick stores EXIF as three lines of header, then hexadecimal."""
    try:
        return bytes.fromhex(text.split(b"\n", 3)[-1].replace(b"\n", b"").decode())
    except ValueError:
        return b""


def _parse_date(text: bytes, zone: bytes = b"") -> datetime | None:
    """None for what a camera with no clock writes: blanks, zeros, the Unix epoch, or a year still to come."""
    if not (match := _DATE.match(text + zone)):
        return None
    try:
        moment = datetime.fromisoformat((b"%s-%s-%s %s%s" % match.groups(b"")).decode())
    except ValueError:
        return _parse_date(text) if zone else None
    is_plausible = _FIRST_PHOTOGRAPH <= moment.date() != date(1970, 1, 1) and moment.year <= date.today().year + 1
    return moment if is_plausible else None
